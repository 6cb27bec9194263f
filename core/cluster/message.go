// Package cluster is the scheduler's logic: joining, ranks, groups, barriers and departures.
// It has no I/O, clock or goroutine. Package control drives it over sockets.
package cluster

import (
	"fmt"
	"strings"

	"github.com/gradwire/gradwire/core/status"
)

// Kind says what a Message means, and so which of its fields are set.
type Kind string

// From a node to the scheduler.
const (
	Join    Kind = "join"    // Application
	Open    Kind = "open"    // Group, Charter
	Leave   Kind = "leave"   // Group, and Failure if the customer failed
	Arrive  Kind = "arrive"  // Group, Text: at its meeting of that name. Step, Nodes and Share if it is elastic.
	Inquire Kind = "inquire" // Group, Text: who keeps that meeting waiting?
	Reserve Kind = "reserve" // Group: a replacement is about to join
	Admit   Kind = "admit"   // Group, Step: it has
	Finish  Kind = "finish"  // the worker will open no more groups
)

// From the scheduler to a node.
const (
	Missing   Kind = "missing"   // Text names who has yet to join
	Welcome   Kind = "welcome"   // Node, Roster
	Refused   Kind = "refused"   // Failure
	Stale     Kind = "stale"     // this job is ending, or has moved: go back to the rendezvous
	Left      Kind = "left"      // Group, Node, and Failure if its customer failed
	Disputed  Kind = "disputed"  // Group, Failure: its members opened it differently
	Dissolved Kind = "dissolved" // Group: every member has left, and none of its frames is in flight
	Passed    Kind = "passed"    // Group, Text: that meeting. Nodes and Shares if it is elastic.
	Reserved  Kind = "reserved"  // Group, Step
	Replaced  Kind = "replaced"  // Node, Contact: a new process has a departed worker's ID
	Awaited   Kind = "awaited"   // Group, Text, Nodes
	Finished  Kind = "finished"  // Node has left every group, present and future, and may still serve
	Gone      Kind = "gone"      // Node has finished, and serves no more
	Lost      Kind = "lost"      // Node, Failure
	Released  Kind = "released"  // the receiver may stop; Failure if the job failed
)

// Message is everything that crosses a control connection.
type Message struct {
	Kind        Kind          `json:"kind"`
	Application *Application  `json:"application,omitempty"`
	Roster      *Roster       `json:"roster,omitempty"`
	Charter     *Charter      `json:"charter,omitempty"`
	Census      *Census       `json:"census,omitempty"`
	Poll        *Poll         `json:"poll,omitempty"`
	Report      *Report       `json:"report,omitempty"`
	Group       uint64        `json:"group,omitempty"`
	Node        int           `json:"node,omitempty"`
	Nodes       []int         `json:"nodes,omitempty"`
	Text        string        `json:"text,omitempty"`
	Failure     *status.Error `json:"failure,omitempty"`
	Contact     *Contact      `json:"contact,omitempty"`
	Step        uint32        `json:"step,omitempty"`
	Share       []byte        `json:"share,omitempty"`
	Shares      [][]byte      `json:"shares,omitempty"`
}

// Size is a job's size. Node IDs number its workers from 0, then its dedicated servers.
type Size struct {
	Workers int `json:"workers"`
	Servers int `json:"servers"`
}

// Contact says where a node runs and how to reach it.
type Contact struct {
	HostName string `json:"host_name"`
	// HostID is equal for nodes that can share memory.
	HostID string `json:"host_id"`
	PID    int    `json:"pid"`
	// Incarnation counts the processes that had this node's ID before.
	Incarnation int `json:"incarnation,omitempty"`
	// TCP has no host if the node listens on every address of the scheduler's host.
	TCP string `json:"tcp,omitempty"`
	// Unix is empty if the node takes no shared-memory links.
	Unix string `json:"unix,omitempty"`
	// RDMA is set if the node takes RDMA links.
	RDMA bool `json:"rdma,omitempty"`
}

// Application asks for a place in the job.
type Application struct {
	Server bool `json:"server"`
	// Rank is negative to have one assigned.
	Rank    int     `json:"rank"`
	Size    Size    `json:"size"`
	Contact Contact `json:"contact"`
}

// Roster lists a formed job's nodes by ID.
type Roster struct {
	Size
	Contacts []Contact `json:"contacts"`
}

// Charter is what the members of a group must agree on.
type Charter struct {
	// Label names the group to users, as in "store 3".
	Label string `json:"label"`
	// Terms are its settings, in words.
	Terms   string `json:"terms"`
	Members []int  `json:"members"`
	// Servers hold its keys.
	Servers []int `json:"servers,omitempty"`
	// Elastic goes on without the members that depart.
	Elastic bool `json:"elastic,omitempty"`
}

// Name is what users call a node.
func (s Size) Name(node int) string {
	if node < s.Workers {
		return fmt.Sprintf("rank %d", node)
	}
	return fmt.Sprintf("server %d", node-s.Workers)
}

// Names lists nodes, and cuts a long list short.
func (s Size) Names(nodes []int) string {
	const most = 16
	var names []string
	for _, node := range nodes[:min(len(nodes), most)] {
		names = append(names, s.Name(node))
	}
	if len(nodes) > most {
		names = append(names, fmt.Sprintf("%d more", len(nodes)-most))
	}
	return strings.Join(names, ", ")
}

func (s Size) String() string { return fmt.Sprintf("%d workers and %d servers", s.Workers, s.Servers) }

func (c Contact) String() string { return fmt.Sprintf("pid %d on %q", c.PID, c.HostName) }

// Describe names a node and its process.
func (r *Roster) Describe(node int) string {
	return fmt.Sprintf("%s (%v)", r.Name(node), r.Contacts[node])
}

// Package scheduler is a job's membership as a pure state machine: joining, ranks, groups, barriers and departures.
// Package control drives it over sockets, and the simulator without them.
//
// Invariants:
//   - It has no I/O, clock or goroutine, so the same messages in always give the same messages out.
//   - A node's ID never changes. A replacement takes a departed node's ID, with a higher incarnation.
//   - A worker is released only once no group needs it as a member or as a server.
//   - Only a backup is promoted, and a live copy is dropped only once all those that replace it are in sync.
//   - Joining, opening, barriers and leaving need no message that grows with the job. The roster goes in pages, and
//     a list of nodes as its runs.
package scheduler

import (
	"fmt"
	"strings"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/base/status"
)

// Kind says what a Message means, and so which of its fields are set.
type Kind string

// From a node to the scheduler.
const (
	Join    Kind = "join"    // Application
	Open    Kind = "open"    // Group, Spec
	Leave   Kind = "leave"   // Group, Step: the collectives that the customer finished, and Failure if it failed
	Arrive  Kind = "arrive"  // Group, Text: at its meeting of that name. Step, Nodes, Share and Exclusive if it is elastic.
	Inquire Kind = "inquire" // Group, Text: who keeps that meeting waiting?
	Reserve Kind = "reserve" // Group: a replacement is about to join
	Admit   Kind = "admit"   // Group, Step: it has
	Resume  Kind = "resume"  // Group: the member has done what it met exclusively for
	Finish  Kind = "finish"  // the worker will open no more groups
	Filled  Kind = "filled"  // Group, Partition: its learner on Node, added by version Step, has caught up
	Drain   Kind = "drain"   // the server, or the worker that has finished, wants to hand its copies over and leave
	Stalled Kind = "stalled" // Group, Text: the member's Stall

	Cut         Kind = "cut"         // Node, Step: the link to that incarnation of it has just broken
	Unreachable Kind = "unreachable" // the same, and Text: why. The scheduler has said nothing since, and must drop one end
	Answered    Kind = "answered"    // the fields of Accused: the node still runs
)

// From the scheduler to a node.
const (
	Missing   Kind = "missing"   // Text names who has yet to join
	Listed    Kind = "listed"    // Page: the next of the roster
	Welcome   Kind = "welcome"   // Node: the receiver's ID, after the last page
	Refused   Kind = "refused"   // Failure: of its Join or Drain
	Opened    Kind = "opened"    // Group, if it may have several copies: the member's Open counts, and any map has been sent
	Accused   Kind = "accused"   // Node, Step, Text: that incarnation of it cannot reach the receiver, for that reason
	Remapped  Kind = "remapped"  // Group, Map
	Stale     Kind = "stale"     // this job is ending, or has moved: go back to the rendezvous
	Left      Kind = "left"      // Group, Nodes, and the Step and Failure of their Leave
	Disputed  Kind = "disputed"  // Group, Failure: its members opened it differently, or one has left it damaged
	Dissolved Kind = "dissolved" // Group: every member has left, and none of its frames is in flight
	Passed    Kind = "passed"    // Group, Text: that meeting. Nodes and Shares if it is elastic.
	Reserved  Kind = "reserved"  // Group, Step
	Admitted  Kind = "admitted"  // Group: the replacement may now change the store
	Replaced  Kind = "replaced"  // Node, Contact: a new process has a vacant ID, or the one after the last
	Awaited   Kind = "awaited"   // Group, Text, Nodes
	Finished  Kind = "finished"  // Nodes have left every group, present and future, and may still serve
	Gone      Kind = "gone"      // Nodes have finished, and serve no more
	Lost      Kind = "lost"      // Node, Failure
	Released  Kind = "released"  // the receiver may stop; Failure if the job failed
)

// Message is everything that crosses a control connection.
type Message struct {
	Kind        Kind          `json:"kind"`
	Application *Application  `json:"application,omitempty"`
	Page        Page          `json:"page,omitempty"`
	Spec        *GroupSpec    `json:"spec,omitempty"`
	Map         *MapUpdate    `json:"map,omitempty"`
	Census      *Census       `json:"census,omitempty"`
	Poll        *Poll         `json:"poll,omitempty"`
	Report      *Report       `json:"report,omitempty"`
	Group       uint64        `json:"group,omitempty"`
	Partition   int           `json:"partition,omitempty"`
	Node        int           `json:"node,omitempty"`
	Nodes       ids.List      `json:"nodes,omitempty"`
	Text        string        `json:"text,omitempty"`
	Failure     *status.Error `json:"failure,omitempty"`
	Contact     *Contact      `json:"contact,omitempty"`
	Step        uint32        `json:"step,omitempty"`
	Ended       uint32        `json:"ended,omitempty"` // in a Leave, the steps that the member had ended
	Share       []byte        `json:"share,omitempty"`
	Shares      [][]byte      `json:"shares,omitempty"`
	Exclusive   bool          `json:"exclusive,omitempty"`
	Damage      *status.Error `json:"damage,omitempty"` // in a Leave, why the other members must not go on
}

// Size is a job's size. Node IDs number its workers from 0, then its dedicated servers.
type Size struct {
	// Workers counts every rank. The job forms without the last Vacant of them.
	Workers int `json:"workers"`
	Vacant  int `json:"vacant,omitempty"`
	// Servers are those that the job forms with. More may join.
	Servers int `json:"servers"`
	// Replicas is the job's GRADWIRE_REPLICAS, or 0 to let each group have its default.
	Replicas int `json:"replicas,omitempty"`
}

// Application asks for a place in the job.
type Application struct {
	Server bool `json:"server"`
	// Rank is negative to have one assigned.
	Rank    int     `json:"rank"`
	Size    Size    `json:"size"`
	Contact Contact `json:"contact"`
	Cores   Cores   `json:"cores"`
	// Encryption is its GRADWIRE_ENCRYPTION, or empty for auto.
	Encryption string `json:"encryption,omitempty"`
	// Joins is set by a server that adds itself to a running job.
	Joins bool `json:"joins,omitempty"`
	// Program is set by a server with a custom handler, whose state cannot be copied.
	Program bool `json:"program,omitempty"`
}

// GroupSpec is what the members of a group must agree on.
type GroupSpec struct {
	// Label names the group to users, as in "store 3".
	Label string `json:"label"`
	// Settings are its settings, in words.
	Settings string   `json:"settings"`
	Members  ids.List `json:"members"`
	// Servers hold its keys, or reduce for it. A map takes their place if it has one.
	Servers ids.List `json:"servers,omitempty"`
	Keyed   bool     `json:"keyed,omitempty"`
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

const mostNames = 16

// Names lists nodes, and cuts a long list short.
func (s Size) Names(nodes []int) string {
	return s.namesOf(nodes[:min(len(nodes), mostNames)], len(nodes))
}

// namesOf lists the first of count nodes.
func (s Size) namesOf(first []int, count int) string {
	var names []string
	for _, node := range first {
		names = append(names, s.Name(node))
	}
	if count > len(first) {
		names = append(names, fmt.Sprintf("%d more", count-len(first)))
	}
	return strings.Join(names, ", ")
}

func (s Size) String() string {
	return fmt.Sprintf("%d workers and %d servers", s.Workers-s.Vacant, s.Servers)
}

// founders counts the nodes that the job forms with.
func (s Size) founders() int { return s.Workers - s.Vacant + s.Servers }

func (s Size) startsVacant(node int) bool { return node >= s.Workers-s.Vacant && node < s.Workers }

package scheduler

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/base/ids"
)

// pageNodes is the most nodes that one message describes.
const pageNodes = 256

// Contact says where a node runs and how to reach it.
type Contact struct {
	HostName string `json:"host_name,omitempty"`
	// HostID is equal for nodes that can share memory.
	HostID string `json:"host_id,omitempty"`
	PID    int    `json:"pid"`
	// Incarnation counts the processes that had this node's ID before.
	Incarnation int `json:"incarnation,omitempty"`
	// TCP has no host if the node listens on every address of the scheduler's host.
	TCP string `json:"tcp,omitempty"`
	// Unix is empty if the node takes no shared-memory links.
	Unix string `json:"unix,omitempty"`
	// RDMA is set if the node takes RDMA links.
	RDMA bool `json:"rdma,omitempty"`
	// Storage is set if the node has a folder for rows that do not fit its memory.
	Storage bool `json:"storage,omitempty"`
	// Share is how many cores the scheduler finds to be the node's own.
	Share int `json:"share,omitempty"`
	// Loops is how many it runs. If it applies with 0, the scheduler chooses.
	Loops int `json:"loops,omitempty"`
}

// Unfilled reports whether this stands for a rank that no process has had yet.
func (c Contact) Unfilled() bool { return c == Contact{} }

func (c Contact) String() string { return fmt.Sprintf("pid %d on %q", c.PID, c.HostName) }

// Roster lists a formed job's nodes by ID. Servers that were added later follow those of its Size.
type Roster struct {
	Size
	Contacts []Contact
}

// Describe names a node and its process.
func (r *Roster) Describe(node int) string {
	return fmt.Sprintf("%s (%v)", r.Name(node), r.Contacts[node])
}

// Page is the next part of a roster. It names each of its hosts once.
type Page []pageHost

type pageHost struct {
	Name string `json:"name"`
	ID   string `json:"id"`
	// Places are those of its nodes in the page. Their Contacts leave the host out.
	Places   ids.List  `json:"places"`
	Contacts []Contact `json:"contacts"`
}

// pages share no memory with the roster, which a replacement may change while they wait to be sent.
func (r *Roster) pages() (pages []Page) {
	for contacts := range slices.Chunk(r.Contacts, pageNodes) {
		var page Page
		hosts := map[[2]string]int{}
		for place, contact := range contacts {
			key := [2]string{contact.HostName, contact.HostID}
			if _, listed := hosts[key]; !listed {
				hosts[key] = len(page)
				page = append(page, pageHost{Name: contact.HostName, ID: contact.HostID})
			}
			host := &page[hosts[key]]
			contact.HostName, contact.HostID = "", ""
			host.Places = append(host.Places, place)
			host.Contacts = append(host.Contacts, contact)
		}
		pages = append(pages, page)
	}
	return pages
}

// Add appends a page's nodes to a roster that has its Size. It reports whether the page was well formed.
func (r *Roster) Add(page Page) bool {
	first, count := len(r.Contacts), 0
	for _, host := range page {
		count += len(host.Contacts)
	}
	if first+count > r.limit() {
		return false
	}
	r.Contacts = slices.Grow(r.Contacts, max(r.Workers+r.Servers-first, count))[:first+count]
	for _, host := range page {
		if len(host.Places) != len(host.Contacts) {
			return false
		}
		for i, place := range host.Places {
			if place >= count {
				return false
			}
			contact := &r.Contacts[first+place]
			*contact = host.Contacts[i]
			contact.HostName, contact.HostID = host.Name, host.ID
		}
	}
	return true
}

// Whole reports whether it has every node of its Size.
func (r *Roster) Whole() bool { return len(r.Contacts) >= r.Workers+r.Servers }

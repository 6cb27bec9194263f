package quorum

import (
	"encoding/json"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
)

// ID names a session. A voter has the ID of its own process's session, so no ID ever stands for two logs.
type ID = scheduler.Session

// Member is a process that keeps the log.
type Member struct {
	ID ID `json:"id"`
	// Address has no host if the process listens on every address of the first scheduler's host.
	Address string `json:"address"`
	// Votes is false while it is a learner.
	Votes bool `json:"votes"`
}

// Membership lists the members by ID. It is empty until the scheduler is replicated. Its list is never changed in place.
type Membership struct {
	// Version counts the changes.
	Version uint64   `json:"version"`
	Members []Member `json:"members"`
}

// Find returns the member with that ID.
func (m Membership) Find(id ID) (Member, bool) {
	for _, member := range m.Members {
		if member.ID == id {
			return member, true
		}
	}
	return Member{}, false
}

// NoteKind says what a Note means, and so which of its fields are set.
type NoteKind string

// From a process to the leader.
const (
	Standby NoteKind = "standby" // Host, Address: the process is a scheduler and no node
	Offer   NoteKind = "offer"   // Address: it listens there for the other voters
	Retire  NoteKind = "retire"  // it is about to stop, and waits until it is no member
)

// From the leader to a process.
const (
	Recruit NoteKind = "recruit" // make an Offer
	Members NoteKind = "members" // Membership
	Outcome NoteKind = "outcome" // the job has ended, with Failure if it failed
)

// Note is a message about the voters themselves. It travels in a session, among the scheduler's messages.
type Note struct {
	Kind       NoteKind      `json:"kind"`
	Host       string        `json:"host,omitempty"`
	Address    string        `json:"address,omitempty"`
	Membership Membership    `json:"membership,omitzero"`
	Failure    *status.Error `json:"failure,omitempty"`
}

// noteMark begins a note. A scheduler.Message begins with a brace.
const noteMark = '!'

// Encode makes the body of a session's message.
func (n Note) Encode() []byte {
	encoded, _ := json.Marshal(n) // plain data
	return append([]byte{noteMark}, encoded...)
}

// ParseNote reports whether the body of a session's message is a note.
func ParseNote(body []byte) (note Note, ok bool) {
	ok = len(body) > 0 && body[0] == noteMark && json.Unmarshal(body[1:], &note) == nil
	return note, ok
}

// Effect is something that a Voter wants done. It is one of the types below. Only a voter that is serving has effects
// on sessions, and those are committed.
type Effect any

type (
	// Packet is for another voter's Step. It may be lost, repeated or overtaken.
	Packet struct {
		To   ID
		Body []byte
	}
	// Reconfigured says that the members have changed.
	Reconfigured struct{ Membership Membership }
	// Serving says that the sessions are this voter's from now on. The founder serves from the start, with none.
	Serving struct{ Sessions []Inherited }
	// Deposed says that they are no longer. Their connections close without a farewell, so that they resume elsewhere.
	Deposed struct{}
	// Opened says that the session which Open named exists.
	Opened struct{ Session ID }
	// Confirmed says that a session's first Count messages have taken effect, and may be acknowledged.
	Confirmed struct {
		Session ID
		Count   uint64
	}
	// Output is the next message of each of some sessions. Kind is empty for a note.
	Output struct {
		To   []ID
		Kind scheduler.Kind
		Body []byte
	}
	// Ended says that a session is over for good.
	Ended struct {
		Session ID
		Cause   string
	}
)

// Inherited is a session as a new leader finds it.
type Inherited struct {
	ID ID
	// Received counts its messages that have taken effect.
	Received uint64
	// Outbox has the messages to it that it may lack. The first has the number Acknowledged.
	Acknowledged uint64
	Outbox       [][]byte
	// Port is where its process listens for as long as it lives. It is empty for a visitor.
	Port string
	// Silent is how many ticks its process is already known to have been silent.
	Silent int
}

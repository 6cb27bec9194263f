package server

import (
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/wire"
)

// member is a loop's way to one member of a group.
type member struct {
	peer *loop.Peer // nil until it has greeted this loop
	// owed waits for the greeting, since until then the member may have no store to take it.
	owed    []wire.Waiting
	backlog wire.Backlog
	// gone is set in an elastic group from a member's departure until its replacement's greeting.
	gone bool
}

// post sends a frame or keeps it. It returns false, having dropped them all, if too many are kept.
func (m *member) post(frame *wire.Frame) bool {
	if m.peer != nil {
		m.peer.Post(frame)
		return true
	}
	m.owed = append(m.owed, m.backlog.Hold(frame))
	if m.backlog.Bytes <= wire.MaxBacklogBytes {
		return true
	}
	m.dropOwed()
	return false
}

func (m *member) greeted(peer *loop.Peer) {
	m.peer = peer
	m.gone = false
	for i := range m.owed {
		peer.Post(&m.owed[i].Frame)
	}
	m.dropOwed()
}

func (m *member) departed() {
	m.dropOwed()
	*m = member{gone: true}
}

func (m *member) dropOwed() {
	for i := range m.owed {
		m.owed[i].Drop()
	}
	m.owed = nil
}

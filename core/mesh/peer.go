package mesh

import (
	"context"
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/transport"
)

var (
	errBanned   = errors.New("it was declared dead")
	errReplaced = errors.New("another process has taken its place")
)

// remote is one incarnation of a peer.
type remote struct {
	id      int
	contact cluster.Contact
	// ctx ends when the incarnation is banned or replaced, or the mesh is closed.
	ctx context.Context
	end context.CancelCauseFunc

	// The mesh's mutex guards the rest.
	claimed bool                   // its link is being made, or was
	joining chan *transport.Socket // takes its further connections while its link is being made
}

func (m *Mesh) newRemote(peer int, contact cluster.Contact) *remote {
	r := &remote{id: peer, contact: contact}
	r.ctx, r.end = context.WithCancelCause(m.ctx)
	return r
}

// Replace says that the peer is now another process, with which no link exists. It neither blocks nor calls a hook.
func (m *Mesh) Replace(peer int, contact cluster.Contact) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.remotes[peer].end(errReplaced)
	m.remotes[peer] = m.newRemote(peer, contact)
	close(m.replaced)
	m.replaced = make(chan struct{})
}

// Ban says that the peer's present incarnation is dead: its dials are refused, and it is dialed no more.
// It neither blocks nor calls a hook.
func (m *Mesh) Ban(peer int) {
	r, _ := m.present(peer)
	r.end(errBanned)
}

// present returns the peer's latest incarnation, and a channel that the next Replace closes.
func (m *Mesh) present(peer int) (*remote, <-chan struct{}) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return m.remotes[peer], m.replaced
}

// identify returns the caller's incarnation, or nil if it is to be refused.
// A replacement may dial before the scheduler's news of it has arrived here.
func (m *Mesh) identify(caller introduction) *remote {
	peer := int(caller.Node)
	if peer >= len(m.remotes) || peer == m.self || int(caller.Callee) != m.incarnation {
		return nil
	}
	patience := time.After(m.config.PeerTimeout)
	for {
		r, replaced := m.present(peer)
		if int(caller.Incarnation) == r.contact.Incarnation && r.ctx.Err() == nil {
			return r
		}
		if int(caller.Incarnation) <= r.contact.Incarnation {
			return nil
		}
		select {
		case <-replaced:
		case <-patience:
			return nil
		case <-m.ctx.Done():
			return nil
		}
	}
}

// claim reports whether the caller is the first to make the link.
func (m *Mesh) claim(r *remote) bool {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	first := !r.claimed
	r.claimed = true
	return first
}

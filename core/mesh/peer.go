package mesh

import (
	"context"
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/tcp"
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
	dialing bool // Connect was called
	stage   stage
	bundle  *tcp.Bundle // if the link is a TCP link
	lanes   int
}

type stage int

const (
	unlinked stage = iota
	settling       // one connection is becoming the link
	settled        // Hooks.Linked has its one call
)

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

// progress returns how far the link has come, and the link itself if it is a TCP link.
func (m *Mesh) progress(r *remote) (stage, *tcp.Bundle) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return r.stage, r.bundle
}

// begin reports whether the caller may make the link. If so, it must settle or abandon it.
func (m *Mesh) begin(r *remote) bool {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if r.stage != unlinked {
		return false
	}
	r.stage = settling
	return true
}

// judge is begin for the peer's dial. When both ends dial, that of the lower ID prevails.
func (m *Mesh) judge(r *remote) answer {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	switch {
	case r.stage == settled:
		return answer{linked, uint8(r.lanes)}
	case r.stage == settling || r.dialing && m.self < r.id:
		return answer{Verdict: busy}
	default:
		r.stage = settling
		return answer{Verdict: accepted}
	}
}

func (m *Mesh) abandon(r *remote) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	r.stage = unlinked
}

func (m *Mesh) settle(r *remote, link transport.Link, err error) {
	m.mutex.Lock()
	r.stage = settled
	m.mutex.Unlock()
	m.hooks.Linked(r.id, r.contact.Incarnation, link, err)
}

package mesh

import (
	"context"
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/tcp"
)

var (
	errBanned   = errors.New("it was declared dead")
	errReplaced = errors.New("another process has taken its place")
)

// process is one incarnation of a node.
type process struct {
	id      int
	contact scheduler.Contact
	// ctx ends when the incarnation is banned or replaced, or the mesh is closed.
	ctx context.Context
	end context.CancelCauseFunc
	// remotes is guarded by the mesh's mutex.
	remotes map[Route]*remote
}

// remote is the far end of one route.
type remote struct {
	*process
	route Route

	// The mesh's mutex guards the rest.
	dialing bool // Connect was called
	stage   stage
	bundle  *tcp.Bundle // if the link is a TCP link
	terms   terms       // set with bundle, and never again
}

// terms are what both ends of a TCP link must have alike.
type terms struct {
	subflows   int
	withinHost bool
}

type stage int

const (
	unlinked stage = iota
	settling       // one connection is becoming the link
	settled        // Hooks.Linked has its one call
)

func (m *Mesh) newProcess(peer int, contact scheduler.Contact) *process {
	p := &process{id: peer, contact: contact, remotes: map[Route]*remote{}}
	p.ctx, p.end = context.WithCancelCause(m.ctx)
	return p
}

// peer needs the mutex. A server that has yet to be added has an empty contact, which precedes its first incarnation.
func (m *Mesh) peer(id int) *process {
	if m.peers[id] == nil {
		var contact scheduler.Contact
		if id < len(m.roster.Contacts) {
			contact = m.roster.Contacts[id]
		}
		m.peers[id] = m.newProcess(id, contact)
	}
	return m.peers[id]
}

// remote needs the mesh's mutex.
func (p *process) remote(route Route) *remote {
	if p.remotes[route] == nil {
		p.remotes[route] = &remote{process: p, route: route}
	}
	return p.remotes[route]
}

// Replace says that the peer is now another process, with which no link exists. It neither blocks nor calls a hook.
func (m *Mesh) Replace(peer int, contact scheduler.Contact) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	m.peer(peer).end(errReplaced)
	m.peers[peer] = m.newProcess(peer, contact)
	close(m.replaced)
	m.replaced = make(chan struct{})
}

// Ban says that the peer's present incarnation is dead: its dials are refused, and it is dialed no more.
// It neither blocks nor calls a hook.
func (m *Mesh) Ban(peer int) {
	p, _ := m.present(peer)
	p.end(errBanned)
}

// present returns the peer's latest incarnation, and a channel that the next Replace closes.
func (m *Mesh) present(peer int) (*process, <-chan struct{}) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	return m.peer(peer), m.replaced
}

// identify returns the caller's end of the route, or nil if it is to be refused.
// A replacement may dial before the scheduler's news of it has arrived here.
func (m *Mesh) identify(caller introduction) *remote {
	peer := int(caller.Node)
	route := Route{From: int(caller.CalleeLoop), Peer: peer, To: int(caller.Loop)}
	misdirected := int(caller.CalleeNode) != m.self || int(caller.Callee) != m.incarnation
	if peer >= len(m.roster.Contacts)+scheduler.MaxAddedServers || peer == m.self || misdirected || route.From >= m.roster.Contacts[m.self].Loops {
		return nil
	}
	patience := time.After(m.config.PeerTimeout)
	for {
		p, replaced := m.present(peer)
		if int(caller.Incarnation) == p.contact.Incarnation && p.ctx.Err() == nil && route.To < p.contact.Loops {
			m.mutex.Lock()
			defer m.mutex.Unlock()
			return p.remote(route)
		}
		if int(caller.Incarnation) <= p.contact.Incarnation {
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
		return answer{linked, uint8(r.terms.subflows), r.terms.withinHost}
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
	m.hooks.Linked(r.route, r.contact.Incarnation, link, err)
}

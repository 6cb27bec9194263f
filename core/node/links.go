package node

import (
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node/mesh"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/loopback"
	"github.com/gradwire/gradwire/core/transport/shm"
)

// A link also breaks when its peer leaves in good order. The scheduler gets this long to say which it was.
const verdictWait = time.Second

// electionWait is how long a replicated scheduler may say nothing, while its voters replace a frozen leader.
const electionWait = 3 * time.Second

// Linker opens links between loops, as mesh.Mesh does.
type Linker interface {
	Connect(mesh.Route)
	Ban(peer int)
	Replace(peer int, contact scheduler.Contact)
	Reconnections() uint64
	Close()
}

func (s *Site) connect(peer *loop.Peer) {
	if peer.ID == s.Node.ID && peer.Loop == s.Loop.Index {
		s.Loop.Defer(func() { peer.Attach(new(loopback.Link)) })
		return
	}
	s.Node.linker.Connect(mesh.Route{From: s.Loop.Index, Peer: peer.ID, To: peer.Loop})
}

// linked takes loop 0's lock first. A replacement is announced to all loops under that lock, so its link cannot
// reach a loop that has yet to hear of it.
func (n *Node) linked(route mesh.Route, incarnation int, link transport.Link, err error) {
	n.Loop.Do(func() {
		n.sites[route.From].fromLoop0(func(s *Site) {
			switch current := incarnation == s.roster.Contacts[route.Peer].Incarnation; {
			case current && err != nil:
				s.Loop.PeerAt(route.Peer, route.To).Break(transport.ExplainLimit(err))
			case current:
				n.Log.Debug("linked", "peer", s.Name(route.Peer), "transport", link.Name(), "loop", route.From, "peer_loop", route.To)
				if shared, ok := link.(*shm.Link); ok {
					shared.StageIn(s.staging)
				}
				s.Loop.PeerAt(route.Peer, route.To).Attach(link)
			case link != nil:
				link.Close()
			}
		})
	})
}

func (s *Site) linkBroken(peer *loop.Peer, cause error) {
	if peer != s.Loop.PeerAt(peer.ID, peer.Loop) {
		return // it has been replaced
	}
	n, contact := s.Node, s.roster.Contacts[peer.ID]
	loss := status.Errorf(status.PeerLost, "%s was lost: the link to it at %s failed: %v", s.Describe(peer.ID), contact.TCP, cause)
	switch {
	case errors.Is(cause, loop.ErrStalled):
		loss = status.Errorf(status.Resource, "%s was given up: %v; check whether it is frozen, or wait for earlier calls before making more",
			s.Describe(peer.ID), cause)
	case peer.ID == n.ID:
		loss = status.Errorf(status.Resource, "the link between two threads of %s failed: %v", s.Describe(n.ID), cause)
	}
	if violation, coded := errors.AsType[*status.Error](cause); coded && violation.Code == status.Internal {
		// The verdict may name only the other end's account, which is that the link was closed.
		n.Log.Warn("closed a link", "to", s.Describe(peer.ID), "cause", cause)
	}
	if peer.ID == n.ID {
		n.stop(loss)
		return
	}
	n.after(0, func() { n.awaitVerdict(peer.ID, contact.Incarnation, cause, loss) })
}

// awaitVerdict gives the scheduler time to say what became of a peer whose link has broken. A node then decides for
// itself that the peer is lost, unless the job can go on without one of the two: all must agree on which.
func (n *Node) awaitVerdict(peer, incarnation int, cause, loss error) {
	report := func(kind scheduler.Kind, text string) {
		if n.absent[peer] == nil {
			n.channel.Send(scheduler.Message{Kind: kind, Node: peer, Step: uint32(incarnation), Text: text})
		}
	}
	wait := verdictWait + control.Slack(n.Config)
	if n.leavesVerdict(peer) {
		report(scheduler.Cut, "")
	} else if n.inReplicatedJob() {
		wait += electionWait
	}
	n.afterUnlessReplaced(wait, peer, incarnation, func() {
		if n.leavesVerdict(peer) {
			report(scheduler.Unreachable, cause.Error())
		} else {
			n.peerLost(peer, loss)
		}
	})
}

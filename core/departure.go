package core

import (
	"cmp"
	"errors"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/cluster"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/control"
	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/status"
)

const (
	// A node that ends without closing may already have sent all that a request needs, and news of its
	// loss can overtake those frames. So pending requests get this long to complete.
	lossGrace = 200 * time.Millisecond
	// A link also breaks when its peer leaves in good order. The scheduler gets this long to say which it was.
	verdictWait = time.Second
)

// departures is what a node has heard of its peers' leaving. Each error says what happened, to a call that needed them.
type departures struct {
	left     map[uint64]map[int]error // by group, until it dissolves
	finished map[int]error            // nodes that have left every group
	absent   map[int]error            // nodes that do not serve either
	lost     map[int]bool             // the absent nodes that failed
	// replaced has the nodes whose ID is now a later process's. The maps above are of that one.
	replaced map[int]error
	// orphaned is set once the scheduler is lost, after which no more is heard.
	orphaned bool
}

func newDepartures() departures {
	return departures{left: map[uint64]map[int]error{}, finished: map[int]error{}, absent: map[int]error{}, lost: map[int]bool{},
		replaced: map[int]error{}}
}

// Departure is nil while a member may still contribute to the group. Once it is not, every frame that
// the member sent in that group has been handled.
func (n *Node) Departure(group uint64, member int) error {
	return cmp.Or(n.left[group][member], n.finished[member], n.replaced[member])
}

// Vacated is Departure for an elastic group, where it holds only until the member is replaced.
func (n *Node) Vacated(group uint64, member int) bool {
	return n.left[group][member] != nil || n.finished[member] != nil
}

// IsReplacement reports whether a node took a departed one's place.
func (n *Node) IsReplacement(node int) bool {
	return n.Roster != nil && n.Roster.Contacts[node].Incarnation > 0
}

// listen takes the scheduler's messages for as long as the node runs.
func (n *Node) listen() {
	for {
		message, err := n.channel.Receive()
		if errors.Is(err, control.ErrDropped) {
			n.stop(status.Errorf(status.PeerLost, "%v; the others have lost %s", err, n.Roster.Describe(n.ID)))
			return
		}
		if err != nil {
			n.Engine.Do(func() { n.schedulerLost(err) })
			return
		}
		if message.Kind == cluster.Released {
			// A worker's calls have reported every failure that concerns it.
			if n.Config.Role == config.Worker {
				message.Failure = nil
			}
			n.stop(cmp.Or(message.Failure.Err(), errReleased))
			return
		}
		if message.Kind == cluster.Lost && message.Node == n.ID {
			n.stop(status.Errorf(status.PeerLost, "the job has dropped this process: %v", message.Failure))
			return
		}
		if message.Node >= 0 && message.Node < len(n.Roster.Contacts) {
			n.Engine.Do(func() { n.hear(message) })
		}
	}
}

func (n *Node) hear(message cluster.Message) {
	who := n.Roster.Name(message.Node)
	switch message.Kind {
	case cluster.Left:
		cause := status.Errorf(status.PeerLost, "%s has finished and closed its store; give every worker the same number of steps", who)
		if message.Failure != nil {
			cause = status.Errorf(status.PeerLost, "%s left after a failure: %v", who, message.Failure)
		}
		if n.left[message.Group] == nil {
			n.left[message.Group] = map[int]error{}
		}
		n.left[message.Group][message.Node] = cause
		n.announceDeparture(message.Group)
	case cluster.Polled:
		n.answerPoll(message.Poll)
	case cluster.Dissolved:
		delete(n.left, message.Group)
		for _, service := range n.services {
			service.Dissolved(message.Group)
		}
	case cluster.Finished, cluster.Gone:
		cause := status.Errorf(status.PeerLost, "%s has finished and left the job", who)
		n.finished[message.Node] = cause
		if message.Kind == cluster.Gone {
			n.markAbsent(message.Node, cause)
		}
		n.announceDeparture(AllGroups)
	case cluster.Lost:
		n.peerLost(message.Node, message.Failure.Err())
	case cluster.Replaced:
		if message.Contact != nil {
			n.replace(message.Node, *message.Contact)
		}
	default:
		if customer := n.customers[message.Group]; customer != nil {
			customer.hear(message)
		}
	}
}

func (n *Node) announceDeparture(group uint64) {
	for _, service := range n.services {
		service.Departed(group)
	}
	for _, customer := range n.customers {
		customer.checkMeetings()
	}
}

func (n *Node) markAbsent(peer int, cause error) {
	n.absent[peer] = cause
	for _, customer := range n.customers {
		customer.checkPeers()
	}
}

func (n *Node) peerLost(peer int, cause error) {
	if n.absent[peer] != nil {
		return
	}
	n.Log.Info("lost a peer", "cause", cause)
	n.lost[peer] = true
	n.activity.lostPeers++
	n.markAbsent(peer, cause)
	n.afterUnlessReplaced(lossGrace, peer, func() { n.cutOff(peer, cause) })
}

// cutOff takes nothing more from a peer, even if it turns out to be alive.
func (n *Node) cutOff(peer int, cause error) {
	n.finished[peer] = cause
	n.mesh.Ban(peer)
	n.Engine.Peer(peer).Break(cause)
	n.announceDeparture(AllGroups)
}

func (n *Node) replace(peer int, contact cluster.Contact) {
	cause := cmp.Or(n.absent[peer], status.Errorf(status.PeerLost, "%s has been replaced", n.Roster.Name(peer)))
	n.cutOff(peer, cause)
	n.replaced[peer], n.Roster.Contacts[peer] = cause, contact
	delete(n.finished, peer)
	delete(n.absent, peer)
	delete(n.lost, peer)
	for _, left := range n.left {
		delete(left, peer)
	}
	n.Engine.Renew(peer)
	n.mesh.Replace(peer, contact)
	n.Log.Info("a peer was replaced", "by", n.Roster.Describe(peer))
}

func (n *Node) afterUnlessReplaced(delay time.Duration, peer int, work func()) {
	incarnation := n.Roster.Contacts[peer].Incarnation
	n.after(delay, func() {
		if n.Roster.Contacts[peer].Incarnation == incarnation {
			work()
		}
	})
}

func (n *Node) linkBroken(peer *engine.Peer, cause error) {
	if peer != n.Engine.Peer(peer.ID) {
		return // it has been replaced
	}
	n.afterUnlessReplaced(verdictWait, peer.ID, func() {
		n.peerLost(peer.ID, status.Errorf(status.PeerLost, "%s was lost: the link to it at %s failed: %v",
			n.Roster.Describe(peer.ID), n.Roster.Contacts[peer.ID].TCP, cause))
	})
}

func (n *Node) schedulerLost(cause error) {
	who := "the scheduler"
	n.orphaned = true
	if node := n.Config.SchedulerNode(); node != config.Unset {
		who = n.Roster.Describe(node) + ", which runs the scheduler,"
	}
	failure := status.Errorf(status.PeerLost, "%s was lost: %v", who, cause)
	for _, customer := range n.customers {
		customer.condemn(failure)
	}
	n.after(lossGrace, func() { n.stop(failure) })
}

// checkPeers condemns the customer if it has lost a server, or a member that had not left.
func (c *Customer) checkPeers() {
	n := c.Node
	for peer, cause := range n.absent {
		member := !c.Elastic && n.lost[peer] && n.left[c.Group][peer] == nil && slices.Contains(c.Members, peer)
		if member || slices.Contains(c.Servers, peer) {
			c.condemn(cause)
		}
	}
}

// condemn refuses new requests at once, and fails pending ones after the grace.
func (c *Customer) condemn(cause error) {
	if c.refusal == nil {
		c.refusal = cause
		c.Node.after(lossGrace, func() { c.Fail(cause) })
	}
}

// DeadNodes counts the nodes of a role that this node knows to be lost. It takes the lock itself.
func (n *Node) DeadNodes(role config.Role) (count int) {
	n.Engine.Do(func() {
		for node := range n.Config.NumWorkers + n.Config.NumServers {
			hostedScheduler := n.orphaned && node == n.Config.SchedulerNode()
			isWorker := node < n.Config.NumWorkers
			if (n.lost[node] || hostedScheduler) && (role == config.Worker && isWorker || role == config.Server && !isWorker) {
				count++
			}
		}
		if role == config.Scheduler && n.orphaned && n.Config.SchedulerNode() == config.Unset {
			count++
		}
	})
	return count
}

package node

import (
	"cmp"
	"errors"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
)

// A node that ends without closing may already have sent all that a request needs, and news of its
// loss can overtake those frames. So pending requests get this long to complete.
const lossGrace = 200 * time.Millisecond

// departure is the failure of a call that needs a node which has left. A node holds one for every other by the end
// of a job and reads few, so the text is made on demand.
type departure struct {
	size scheduler.Size
	node int
	how  string
	// collectives is how many it had finished in the group that it left.
	collectives uint32
}

func (d *departure) Error() string { return d.size.Name(d.node) + " " + d.how }
func (d *departure) Unwrap() error { return &status.Error{Code: status.PeerLost, Message: d.Error()} }

// departures yields each of the nodes with its failure.
func (n *Node) departures(nodes []int, how string, collectives uint32) iter.Seq2[int, error] {
	causes := make([]departure, len(nodes))
	for i, node := range nodes {
		causes[i] = departure{n.Roster.Size, node, how, collectives}
	}
	return func(yield func(int, error) bool) {
		for i := 0; i < len(causes) && yield(causes[i].node, &causes[i]); i++ {
		}
	}
}

// listen takes the scheduler's messages for as long as the node runs.
func (n *Node) listen(channel *control.Channel) {
	for n.ctx.Err() == nil {
		message, err := channel.Receive()
		switch {
		case errors.Is(err, control.ErrDropped):
			n.stop(status.Errorf(status.PeerLost, "%v; the others have lost %s", err, n.Describe(n.ID)))
		case err != nil:
			n.Loop.Do(func() { n.schedulerLost(err) })
			return
		default:
			n.receive(message)
		}
	}
}

// receive takes the lock itself.
func (n *Node) receive(message scheduler.Message) {
	switch {
	case message.Kind == scheduler.Released && n.Config.Role == config.Worker:
		n.stop(errReleased) // its calls have reported every failure that concerns it
	case message.Kind == scheduler.Released:
		n.stop(cmp.Or(message.Failure.Err(), errReleased))
	case message.Kind == scheduler.Lost && message.Node == n.ID:
		n.Log.Warn("the job has dropped this process", "cause", message.Failure) // a program that hangs makes no call that could say so
		if n.dropped != nil {
			n.dropped()
		}
		n.stop(status.Errorf(status.PeerLost, "the job has dropped this process: %v", message.Failure))
	case message.Kind == scheduler.Refused && message.Failure != nil:
		n.stop(message.Failure)
	case message.Node >= 0 && message.Node < n.Nodes() || message.Kind == scheduler.Replaced && message.Node == n.Nodes():
		n.Loop.Do(func() { n.hear(message) })
	}
}

func (n *Node) hear(message scheduler.Message) {
	switch message.Kind {
	case scheduler.Left:
		how := "has finished and closed its store; give every worker the same number of steps"
		if message.Failure != nil {
			how = "left after a failure: " + message.Failure.Message
		}
		causes := n.departures(message.Nodes, how, message.Step)
		n.recordDeparture(func(s *Site) { s.membersLeft(message.Group, causes) })
	case scheduler.Polled:
		n.answerPoll(message.Poll)
	case scheduler.Accused:
		message.Kind = scheduler.Answered
		n.channel.Send(message)
	case scheduler.Remapped:
		if message.Map != nil {
			n.remap(message.Group, message.Map)
		}
	case scheduler.Dissolved:
		n.eachSite(func(s *Site) { s.groupDissolved(message.Group) })
	case scheduler.Finished, scheduler.Gone:
		causes := n.departures(message.Nodes, "has finished and left the job", 0)
		if message.Kind == scheduler.Gone {
			maps.Insert(n.absent, causes)
			n.checkPeers()
		}
		n.recordDeparture(func(s *Site) { s.nodesFinished(causes) })
		for node, cause := range causes {
			if node >= n.Roster.Workers { // It has drained, so nobody should dial it or wait for it.
				n.cutOff(node, cause)
			}
		}
	case scheduler.Lost:
		n.peerLost(message.Node, message.Failure.Err())
	case scheduler.Replaced:
		if message.Contact != nil {
			n.replace(message.Node, *message.Contact)
		}
	default:
		if customer := n.customers[message.Group]; customer != nil {
			customer.hear(message)
		}
	}
}

// noteUnfilled makes the ranks that the job has yet to grow to look like those of workers that have left.
func (n *Node) noteUnfilled() {
	unfilled := slices.DeleteFunc(idRange(n.Config.NumWorkers, n.Config.Ranks()), func(rank int) bool { return !n.Roster.Contacts[rank].Unfilled() })
	if len(unfilled) > 0 {
		causes := n.departures(unfilled, "has yet to join the job", 0)
		maps.Insert(n.absent, causes)
		n.eachSite(func(s *Site) { s.nodesFinished(causes) })
	}
}

// recordDeparture tells every site, and then fails the meetings that needed the departed.
func (n *Node) recordDeparture(record func(*Site)) {
	n.eachSite(record)
	for _, customer := range n.customers {
		customer.checkMeetings()
	}
}

func (n *Node) checkPeers() {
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
	n.absent[peer] = cause
	n.checkPeers()
	n.afterUnlessReplaced(lossGrace, peer, n.Roster.Contacts[peer].Incarnation, func() { n.cutOff(peer, cause) })
}

// cutOff takes nothing more from a peer, even if it turns out to be alive.
func (n *Node) cutOff(peer int, cause error) {
	n.linker.Ban(peer)
	n.recordDeparture(func(s *Site) {
		s.Loop.Ban(peer, cause)
		s.nodesFinished(maps.All(map[int]error{peer: cause}))
	})
}

func (n *Node) replace(peer int, contact scheduler.Contact) {
	cause := cmp.Or(n.absent[peer], status.Errorf(status.PeerLost, "%s has been replaced", n.Name(peer)))
	contacts := slices.Clone(n.Roster.Contacts)
	if peer == len(contacts) {
		contacts = append(contacts, contact)
	} else {
		contacts[peer] = contact
		n.cutOff(peer, cause)
	}
	delete(n.absent, peer)
	delete(n.lost, peer)
	// The linker hears first, since a loop may dial the replacement as soon as it knows of it.
	n.linker.Replace(peer, contact)
	n.eachSite(func(s *Site) { s.nodeReplaced(peer, cause, contacts) })
	n.Log.Info("a peer was replaced", "by", n.Describe(peer))
}

// afterUnlessReplaced needs no lock.
func (n *Node) afterUnlessReplaced(delay time.Duration, peer, incarnation int, work func()) {
	n.after(delay, func() {
		if n.Roster.Contacts[peer].Incarnation == incarnation {
			work()
		}
	})
}

func (n *Node) schedulerLost(cause error) {
	who := "the scheduler"
	n.orphaned = true
	if node := n.Config.SchedulerNode(); node != config.Unset && !errors.Is(cause, control.ErrNoMajority) {
		who = n.Roster.Describe(node) + ", which runs the scheduler,"
	}
	failure := status.Errorf(status.PeerLost, "%s was lost: %v", who, cause)
	for _, customer := range n.customers {
		customer.failAfterGrace(failure)
	}
	n.after(lossGrace, func() { n.stop(failure) })
}

// checkPeers fails the customer if it has lost a server with the only copy of its keys, or a member that had not left.
func (c *Customer) checkPeers() {
	n := c.Node
	for _, member := range c.Members {
		if !c.Elastic && n.lost[member] && n.left[c.Group][member] == nil {
			c.failAfterGrace(n.absent[member])
		}
	}
	if c.replicated || c.awaitsMap || !c.keyed && n.mapped && c.reductions == 0 {
		return
	}
	for _, server := range c.Servers {
		cause := n.absent[server]
		if !c.keyed {
			cause = cmp.Or(cause, n.replaced[server]) // its plans were made for the earlier process
		}
		if cause != nil {
			c.failAfterGrace(cause)
		}
	}
}

// failAfterGrace refuses new requests at once, and fails pending ones after the grace.
func (c *Customer) failAfterGrace(cause error) {
	if c.refusal == nil {
		c.refusal = cause
		c.Node.after(lossGrace, func() { c.Fail(cause) })
	}
}

// LastDeparted is the latest incarnation of a member that is known to have departed, or -1.
// Loops may still take its frames, since a loss has a grace.
func (n *Node) LastDeparted(group uint64, member int) int {
	incarnation := n.Roster.Contacts[member].Incarnation
	if n.absent[member] != nil || n.Vacated(group, member) {
		return incarnation
	}
	return incarnation - 1
}

// HasLostPeers reports whether any node was ever lost.
func (n *Node) HasLostPeers() bool { return n.activity.lostPeers > 0 }

// DeadNodes counts the nodes of a role that this node knows to be lost. It takes the lock itself.
func (n *Node) DeadNodes(role config.Role) (count int) {
	n.Loop.Do(func() {
		for node := range n.Nodes() {
			hostedScheduler := n.orphaned && node == n.Config.SchedulerNode()
			isWorker := node < n.Config.Ranks()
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

package sim

import "github.com/gradwire/gradwire/core/cluster"

// node is what workers and servers share: joining, and news of departures. It mirrors core/departure.go.
type node struct {
	*process
	application  cluster.Application
	incarnations []int // by node ID, and nil until it is welcomed
	// These are by node ID, as in core's departures.
	left, finished, absent, lost map[int]bool
	service                      service
}

type service interface {
	welcomed()
	// departed follows any change in what the node knows of its peers.
	departed()
	// handle takes the scheduler's messages about the store.
	handle(message cluster.Message)
}

func (w *world) startNode(role string, rank int, service service) *node {
	n := &node{process: w.spawn(role), service: service, left: map[int]bool{}, finished: map[int]bool{}, absent: map[int]bool{}, lost: map[int]bool{}}
	n.application = cluster.Application{Server: role == "server", Rank: rank, Size: w.size, Contact: cluster.Contact{PID: n.pid}}
	n.linkBroken = n.suspect
	n.after(w.IntN(10), n.apply)
	n.after(2*joinTimeout, func() {
		if n.incarnations == nil {
			n.exit()
		}
	})
	return n
}

func (n *node) apply() { n.tell(cluster.Message{Kind: cluster.Join, Application: &n.application}) }

func (n *node) tell(message cluster.Message) {
	message.Group = groupID
	n.send(n.scheduler.process, control(message), func() { n.scheduler.receive(n, message) })
}

func (n *node) hear(message cluster.Message) {
	switch peer := message.Node; message.Kind {
	case cluster.Missing:
	case cluster.Stale:
		n.tally["replacement is told to try again"]++
		n.after(verdictWait, n.apply)
	case cluster.Refused, cluster.Released:
		n.exit()
	case cluster.Welcome:
		for _, contact := range message.Roster.Contacts {
			n.incarnations = append(n.incarnations, contact.Incarnation)
		}
		n.service.welcomed()
	case cluster.Left:
		n.left[peer] = true
		n.service.departed()
	case cluster.Finished, cluster.Gone:
		n.finished[peer], n.absent[peer] = true, n.absent[peer] || message.Kind == cluster.Gone
		n.service.departed()
	case cluster.Lost:
		if peer == n.node {
			n.tally["node learns that it was dropped"]++
			n.exit()
		} else {
			n.peerLost(peer)
		}
	case cluster.Replaced:
		n.cutOff(peer)
		n.incarnations[peer] = message.Contact.Incarnation
		n.left[peer], n.finished[peer], n.absent[peer], n.lost[peer] = false, false, false, false
		n.retryStalled()
	default:
		n.service.handle(message)
	}
}

func (n *node) vacated(peer int) bool { return n.left[peer] || n.finished[peer] }

// banned reports whether the mesh takes nothing more from a process.
func (n *node) banned(peer *process) bool {
	return peer.incarnation < n.incarnations[peer.node] || n.lost[peer.node] && n.finished[peer.node]
}

func (n *node) peerLost(peer int) {
	if n.absent[peer] {
		return
	}
	n.lost[peer], n.absent[peer] = true, true
	n.service.departed()
	n.afterUnlessReplaced(lossGrace, peer, func() { n.cutOff(peer) })
}

func (n *node) cutOff(peer int) {
	n.log("%v cuts off %s", n, n.size.Name(peer))
	n.finished[peer] = true
	n.service.departed()
}

func (n *node) afterUnlessReplaced(delay, peer int, do func()) {
	incarnation := n.incarnations[peer]
	n.after(delay, func() {
		if n.incarnations[peer] == incarnation {
			do()
		}
	})
}

// suspect gives the scheduler time to say why a link broke.
func (n *node) suspect(peer *process) {
	switch {
	case peer == n.scheduler.process:
		n.after(lossGrace, n.exit)
	case n.incarnations == nil || peer.node >= 0 && peer.incarnation > n.incarnations[peer.node]:
		n.after(verdictWait, func() { n.suspect(peer) }) // it will find out when it comes to use the link
	case peer.node >= 0 && peer.incarnation == n.incarnations[peer.node]:
		n.afterUnlessReplaced(verdictWait, peer.node, func() { n.peerLost(peer.node) })
	}
}

package collective

import (
	"slices"

	"github.com/gradwire/gradwire/core/node"
)

// departures is what a group knows of the members that have gone. A member says how many collectives it had finished,
// and it finishes one only after all have offered it and it has sent its whole part. So every member can tell whether
// one of its calls is stranded, even with no link to the one that left.
type departures struct {
	// stale says that some node has departed since the members were last looked at.
	stale bool
	// cause is nil while all remain. Otherwise it is the departure of one that finished the fewest calls.
	cause    error
	finished uint32 // It wraps round.
	// postponed says that a call is stranded, and that the group fails once some others have ended.
	postponed bool
}

func (g *Group) findDepartures() {
	d, customer := &g.departures, g.customer
	d.stale = false
	for member := range customer.Members {
		cause, finished := customer.Departure(member), customer.FinishedBy(member)
		// Of equals, the shortest account is the first: one that failed for another's departure repeats that one's.
		if cause != nil && (d.cause == nil || int32(finished-d.finished) < 0 || finished == d.finished && len(cause.Error()) < len(d.cause.Error())) {
			d.cause, d.finished = cause, finished
		}
	}
}

// checkCalls looks at every pending call and message.
func (g *Group) checkCalls() {
	for _, queues := range g.matchers {
		if queues.offered > 0 {
			(*queues.calls.At(queues.offered - 1)).checkDepartures()
		}
	}
	for running := range g.agreed {
		running.checkDepartures()
	}
	g.checkDepartures()
}

// strand fails the group, but only once this member has finished as many calls as the one that left. Those can still
// end everywhere, and other members may need this one to pass on their data.
func (g *Group) strand(stranded node.Operation, departure error) {
	d, ended := &g.departures, g.customer.Collectives
	if d.stale {
		g.findDepartures()
	}
	if d.cause != nil && int32(ended-d.finished) < 0 && ended != uint32(g.offered) {
		d.postponed = true
		return
	}
	g.customer.Stranded(stranded, departure)
}

// checkDepartures fails the group if the operation needs a member that has gone.
func (o *operation) checkDepartures() {
	g, customer := o.group, o.group.customer
	if g.departures.stale {
		g.findDepartures()
	}
	d := &g.departures
	switch {
	case d.cause == nil || g.abandoned:
	case o.transfer != nil || !g.peers.Direct():
		if int32(d.finished-uint32(g.offered)) < 0 {
			g.strand(o, d.cause)
		}
	default:
		// Nothing is relayed, and what a member gave before it left is enough.
		awaited := o.Awaited()
		for member, id := range customer.Members {
			if departure := customer.Departure(member); departure != nil && slices.Contains(awaited, id) {
				g.strand(o, departure)
			}
		}
	}
}

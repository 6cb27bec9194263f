package collective

import "slices"

// departures is what a group knows of the members that have gone. A member says how many collectives it had finished,
// and it finishes one only after all have offered it and it has sent its whole part. So every member can tell whether
// one of its calls is stranded, even with no link to the one that left.
type departures struct {
	// stale says that some node has departed since the members were last looked at.
	stale bool
	// cause is nil while all remain. Otherwise it is the departure of one that finished the fewest calls.
	cause    error
	finished uint32 // It wraps round.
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
			customer.Stranded(o, d.cause)
		}
	default:
		// Nothing is relayed, and what a member gave before it left is enough.
		awaited := o.Awaited()
		for member, node := range customer.Members {
			if departure := customer.Departure(member); departure != nil && slices.Contains(awaited, node) {
				customer.Stranded(o, departure)
			}
		}
	}
}

package cluster

import (
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/status"
)

// replace gives a departed worker's seat in an elastic job to a newcomer. It reports whether the newcomer was answered.
func (s *Scheduler) replace(newcomer applicant) bool {
	if !s.elastic || s.ended || newcomer.Server || newcomer.Size != s.roster.Size || newcomer.Rank >= s.roster.Workers {
		return false
	}
	vacant := func(seat seat) bool { return seat.state >= gone }
	node := newcomer.Rank
	if node < 0 {
		node = slices.IndexFunc(s.seats[:s.roster.Workers], vacant)
	}
	// The holder of the seat may be dead, and not yet known to be.
	if node < 0 || !vacant(s.seats[node]) || s.serverLost || s.spansHosts && strings.HasPrefix(newcomer.Contact.TCP, "127.") {
		s.reply(newcomer.session, Message{Kind: Stale, Text: "its rank is still held by a running worker, or the job is ending"})
		return true
	}
	contact := newcomer.Contact
	contact.Incarnation = s.roster.Contacts[node].Incarnation + 1
	delete(s.nodes, s.seats[node].session)
	s.broadcast(Message{Kind: Replaced, Node: node, Contact: &contact})
	s.seats[node], s.roster.Contacts[node], s.nodes[newcomer.session] = seat{session: newcomer.session}, contact, node
	for _, g := range s.groups {
		if g.standing[node], g.from[node] = left, never; g.Elastic {
			g.standing[node] = expected
		}
	}
	roster := Roster{s.roster.Size, slices.Clone(s.roster.Contacts)}
	s.send(node, Message{Kind: Welcome, Node: node, Roster: &roster})
	s.recountDepartures(node)
	return true
}

// recountDepartures tells a replacement of those that it missed.
func (s *Scheduler) recountDepartures(to int) {
	for node, seat := range s.seats {
		if seat.state != active {
			kind := map[state]Kind{finished: Finished, gone: Gone, lost: Lost}[seat.state]
			s.send(to, Message{Kind: kind, Node: node, Failure: seat.loss})
		}
	}
	for _, id := range s.groupIDs() {
		g := s.groups[id]
		for _, member := range g.Members {
			if g.Elastic && g.standing[member] == left {
				s.send(to, Message{Kind: Left, Group: id, Node: member})
			}
		}
	}
}

// refuseReplacement keeps a replacement's mistake, or its lateness, from harming the others.
func (s *Scheduler) refuseReplacement(node int, id uint64, charter *Charter) error {
	switch running, who := s.groups[id], s.roster.Name(node); {
	case !s.isReplacement(node):
		return nil
	case !charter.Elastic:
		return status.Errorf(status.Config, "%s is a replacement, and %s is not elastic; a replacement can open only stores with elastic=True", who, charter.Label)
	case s.dissolved[id]:
		return status.Errorf(status.PeerLost, "%s is a replacement, and came too late: the others have finished with %s", who, charter.Label)
	case running != nil && running.Terms != charter.Terms:
		return status.Errorf(status.Mismatch, "%s is %s, but its replacement for %s has %s; create it alike on every member",
			charter.Label, running.Terms, who, charter.Terms)
	}
	return nil
}

func (s *Scheduler) isReplacement(node int) bool { return s.roster.Contacts[node].Incarnation > 0 }

// survived reports whether the job's losses were only of workers that it could do without.
func (s *Scheduler) survived() bool { return s.elastic && !s.serverLost && s.anyFinished }

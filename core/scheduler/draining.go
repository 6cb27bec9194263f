package scheduler

import (
	"github.com/gradwire/gradwire/core/base/status"
)

// drain takes a node out of every plan. It is released once no map lists it.
func (s *Scheduler) drain(node int) {
	record := &s.nodes[node]
	switch {
	case node >= s.roster.Workers && !s.Replicated():
		s.refuseDrain(node, status.Errorf(status.Cancelled, "%s was stopped, and could not hand its keys over, since the job "+
			"keeps one copy of them; GRADWIRE_REPLICAS=2 would let it", s.roster.Name(node)))
	case node >= s.roster.Workers:
		record.draining = true
	case record.state == finished && s.Replicated() && !s.windingDown():
		record.draining = true
	}
	s.settle()
}

// windingDown reports whether most workers have finished. Handing over would then pile all state on the last few.
func (s *Scheduler) windingDown() bool {
	counts := map[state]int{}
	for _, record := range s.nodes[:s.roster.Workers] {
		counts[record.state]++
	}
	return counts[finished] > counts[active]
}

// settleDrains releases the servers that have handed over, and ends those that cannot. It reports whether one was lost.
func (s *Scheduler) settleDrains() (anyLost bool) {
	for node := s.roster.Workers; node < len(s.nodes); node++ {
		record := &s.nodes[node]
		if !record.draining || record.state != active {
			continue
		}
		switch waits, refusal := s.handover(node); {
		case waits:
		case refusal != nil:
			s.refuseDrain(node, refusal)
			return true
		default:
			s.reply(record.session, Message{Kind: Released})
			record.state = gone
			s.news.add(topic{kind: Gone}, node)
		}
	}
	return false
}

// handover reports whether copies are still moving off a server, or else what it cannot hand over.
func (s *Scheduler) handover(node int) (waits bool, refusal error) {
	for _, id := range s.groupIDs() {
		switch g := s.groups[id]; {
		case !g.serving[node] || !g.Keyed:
		case g.placement == nil:
			refusal = status.Errorf(status.Resource, "%s could not hand over its part in %s, which is not replicated; "+
				"set GRADWIRE_REPLICAS=2 for every process of the job", s.roster.Name(node), g.Label)
		case len(g.placement.sites) == 0:
			refusal = status.Errorf(status.Resource, "%s could not hand over its copies of %s, since no other server remains; "+
				"add one with `gradwire server --join` before stopping the last", s.roster.Name(node), g.Label)
		default:
			waits = true
		}
	}
	return waits, refusal
}

func (s *Scheduler) refuseDrain(node int, refusal error) {
	s.send(Message{Kind: Refused, Failure: status.From(refusal)}, node)
	s.lose(node, refusal.Error())
}

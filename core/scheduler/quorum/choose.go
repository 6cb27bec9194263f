package quorum

// standing ranks the candidates, best first. A process that runs no user's program is less likely to die.
type standing int

const (
	leading standing = iota
	standby
	server
	worker
	slow
)

// candidate is a process that could be a voter.
type candidate struct {
	id       ID
	host     string
	standing standing
	outside  int // 1 unless it is a member
	node     int
	// vital is set if the job cannot outlive its host anyway. Spreading the voters from there would only hand a majority
	// to workers, any number of which an elastic job must outlive.
	vital bool
}

func (s *state) candidate(id ID) (candidate, bool) {
	of := s.sessions[id]
	if of == nil || of.retiring {
		return candidate{}, false
	}
	if of.standby {
		return candidate{id: id, host: of.host, standing: standby}, true
	}
	place, live := s.logic.Place(id)
	found := candidate{id: id, host: place.Contact.HostID, standing: worker, node: place.Node}
	if place.Server {
		found.standing = server
	}
	return found, live
}

// shapes are the numbers of voters, and the most that one host may have, best first. The first two survive the loss of
// any host. An even number survives no more losses than the odd one below it.
var shapes = []struct{ voters, perHost int }{{5, 2}, {3, 1}, {5, 3}, {3, 2}, {5, 5}, {3, 3}, {1, 1}}

// choose fills the best shape that it can from candidates, which are in order of preference.
func choose(candidates []candidate) []candidate {
	for _, shape := range shapes {
		var chosen []candidate
		onHost := map[string]int{}
		for _, each := range candidates {
			if !each.vital && onHost[each.host] == shape.perHost {
				continue
			}
			onHost[each.host]++
			if chosen = append(chosen, each); len(chosen) == shape.voters {
				return chosen
			}
		}
	}
	return nil
}

package scheduler

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/base/status"
)

// Location tells a reader where a store's keys are.
type Location struct {
	Group uint64 `json:"group"`
	// Map is whole. It is nil for a store with one copy, whose partitions follow from its Servers.
	Map     *MapUpdate `json:"map,omitempty"`
	Servers ids.List   `json:"servers,omitempty"`
	// Contacts have only TCP and Loops, of the nodes that hold copies.
	Contacts map[int]Contact `json:"contacts"`
}

// Locate finds a store by its customer ID, or by its group unless that is zero. It changes nothing.
// If the store is not open, it gives no location, and says what is.
func (s *Scheduler) Locate(customer int64, id uint64) (found *Location, absence string, err error) {
	label := fmt.Sprintf("store %d", customer)
	var open []string
	var matches []uint64
	for _, each := range s.groupIDs() {
		if g := s.groups[each]; g.Keyed {
			open = append(open, g.Label)
			if each == id || id == 0 && g.Label == label {
				matches = append(matches, each)
			}
		}
	}
	switch {
	case !s.Formed():
		return nil, "the job has yet to form", nil
	case len(matches) == 0:
		slices.Sort(open)
		return nil, fmt.Sprintf("%s is not open; the job has %s", label, cmp.Or(strings.Join(open[:min(len(open), 8)], ", "), "no store")), nil
	case len(matches) > 1 && slices.Equal(s.groups[matches[0]].Members, s.groups[matches[1]].Members):
		return nil, label + " is being opened again", nil
	case len(matches) > 1:
		return nil, "", status.Errorf(status.Argument, "the job has a %s on ranks %v and another on ranks %v; give each its own customer_id",
			label, s.groups[matches[0]].Members, s.groups[matches[1]].Members)
	}
	found, err = s.locate(matches[0])
	return found, "", err
}

func (s *Scheduler) locate(id uint64) (*Location, error) {
	g := s.groups[id]
	if g.dispute != nil {
		return nil, status.Errorf(status.PeerLost, "%s has failed: %v", g.Label, g.dispute)
	}
	found, holders := &Location{Group: id, Servers: slices.Clone(g.Servers), Contacts: map[int]Contact{}}, g.Servers
	if g.placement != nil {
		found.Map, holders = g.placement.current.Whole(), g.placement.current.Servers()
	}
	for _, node := range holders {
		if g.placement == nil && !s.Live(node) {
			return nil, status.Errorf(status.PeerLost, "%s has lost %s, which held some of its keys", g.Label, s.roster.Describe(node))
		}
		contact := &s.roster.Contacts[node]
		found.Contacts[node] = Contact{TCP: contact.TCP, Loops: contact.Loops}
	}
	return found, nil
}

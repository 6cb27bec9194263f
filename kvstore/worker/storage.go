package worker

import (
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// checkStorage refuses a table that some server could not hold, before anything is sent, so the store stays usable.
func (s *Store) checkStorage(key Key, spec table.Spec) error {
	contacts := s.Node.Roster.Contacts
	for _, server := range s.Servers {
		if spec.Tiered() && server < len(contacts) && !contacts[server].Storage && !contacts[server].Unfilled() {
			return status.Errorf(status.Config, "table %v has max_memory, but %s has no folder for its other rows; "+
				"set GRADWIRE_STORAGE for every server, as `gradwire launch --storage DIR` does", key, s.Node.Roster.Name(server))
		}
	}
	return nil
}

// Package snapshot moves all that the servers hold of a key out of them and back in, in bounded memory at both ends.
//
// A Saver has every server write its snapshot to a checkpoint, while pushes go on. A Stream reads or writes live state,
// one plane at a time, and its caller keeps pushes away. A plane is in the order of its key, whatever the layout, so any
// servers can take it back.
package snapshot

import (
	"slices"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// batchBytes is about how much of a plane is in flight at once.
const batchBytes = 8 << 20

// Request is a message for the part at a position in a key's layout.
type Request struct {
	Part    int
	Message protocol.Message
}

// ToEveryPart addresses one message to all of a key.
func ToEveryPart(key *protocol.Layout, message protocol.Message) (requests []Request) {
	for part := range key.Parts {
		requests = append(requests, Request{part, message})
	}
	return requests
}

// Servers carries requests. Each part serves them in the order in which they were given.
type Servers interface {
	// Ask returns once every request has been answered. take gets each reply, with its request's position.
	Ask(key *protocol.Layout, requests []Request, take func(request int, reply protocol.Message) error) error
	// Tell asks for no replies. A request that fails then fails the store.
	Tell(key *protocol.Layout, requests []Request) error
}

// Ask is Servers.Ask for replies of one type. take may be nil.
func Ask[Reply protocol.Message](servers Servers, key *protocol.Layout, requests []Request, take func(request int, reply Reply) error) error {
	return servers.Ask(key, requests, func(request int, message protocol.Message) error {
		reply, expected := message.(Reply)
		if !expected {
			return wire.Malformed("a request about key %s got a reply of type %T", key.Name, message)
		}
		if take == nil {
			return nil
		}
		return take(request, reply)
	})
}

// Stream reads and writes keys through one batch of memory.
type Stream struct {
	Servers Servers
	batch   []byte
}

func (s *Stream) resize(bytes int) []byte {
	s.batch = slices.Grow(s.batch[:0], bytes)[:bytes]
	return s.batch
}

// Describe says what the servers keep for a key. A table's counts are summed over its parts.
func (s *Stream) Describe(key *protocol.Layout) (total protocol.State, err error) {
	requests := ToEveryPart(key, new(protocol.Describe))
	if key.Table == nil {
		requests = requests[:1]
	}
	var stats table.Stats
	err = Ask(s.Servers, key, requests, func(part int, state *protocol.State) error {
		if part == 0 {
			total = *state
		}
		stats.Rows += state.Stats.Rows
		stats.Candidates += state.Stats.Candidates
		stats.Evicted += state.Stats.Evicted
		stats.Bytes += state.Stats.Bytes
		stats.Fetched += state.Stats.Fetched
		stats.Stalls += state.Stats.Stalls
		return nil
	})
	total.Stats = stats
	if err == nil && (total.Table == nil) != (key.Table == nil) {
		err = wire.Malformed("key %s was described as another kind of key", key.Name)
	}
	return total, err
}

// PlaneName is that of a plane of a State in checkpoints. It is empty for a plane that the class does not have.
func PlaneName(plane protocol.Plane, class string) string {
	if plane < protocol.FirstSlotPlane {
		return [...]string{checkpoint.Value, checkpoint.Master}[plane]
	}
	if slots := optim.SlotNames(class); int(plane-protocol.FirstSlotPlane) < len(slots) {
		return slots[plane-protocol.FirstSlotPlane]
	}
	return ""
}

// PlaneNames lists those of a state.
func PlaneNames(state protocol.State) (names []string) {
	names = slices.Grow(names, len(state.Planes))
	for _, plane := range state.Planes {
		names = append(names, PlaneName(plane, state.Class))
	}
	return names
}

// PlaneNamed undoes PlaneName. For an unknown name it returns a plane that is not Valid.
func PlaneNamed(name, class string) (plane protocol.Plane) {
	for plane < protocol.StatePlanes && PlaneName(plane, class) != name {
		plane++
	}
	return plane
}

// Package tracker tells each reader that fetches a version which other reader to follow.
//
// Its invariants:
//   - A reader follows only one that joined before it, so there is no cycle.
//   - A session has at most one entry, which ends with it. So the gateway's limit on sessions bounds the state.
//   - It only advises. A reader that is given nobody, or somebody useless, gets its pieces from the servers.
package tracker

import (
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
)

// Linger is how long a reader that has finished goes on offering its pieces.
const Linger = 5 * time.Second

// Samples counts the blocks by which readers are compared.
const Samples = 16

// Join enters a fetch in place of the reader's last. The reply is Lead.
type Join struct {
	Version uint64
	// Own has no address if the reader cannot relay.
	Own Lead
	// Sample has a hash of the pieces that it wants for each of some blocks, the same for all readers, or zero for none.
	Sample [Samples]uint64
	// Bytes estimates all that it wants.
	Bytes int64
}

// Lead names a reader's fetch. One with no address stands for the servers.
type Lead struct {
	Address netip.AddrPort `json:",omitzero"`
	Offer   uint64
}

// Rejoin says that the session's leader is of no use, and nobody else is sent to that. The reply is Lead.
type Rejoin struct{}

// Finish ends the session's fetch. If the reader still has all its pieces, others may follow it for a while.
type Finish struct{ HasAll bool }

// tracker is safe for concurrent use.
type tracker struct {
	mutex sync.Mutex
	// entries are in the order of joining.
	entries []*entry
}

type entry struct {
	Join
	host string
	// from is where its connection came from.
	from netip.Addr

	leader   *entry
	finished time.Time
	// withdrawn is set once nobody more should follow it.
	withdrawn bool
}

// membership is a session's state.
type membership struct {
	tracker *tracker
	entry   *entry
}

func (m *membership) Close() {
	if m.entry != nil {
		m.tracker.remove(m.entry)
	}
}

// Install gives a gateway a tracker of its own.
func Install(g *gateway.Gateway) {
	t := new(tracker)
	gateway.Handle(g, func(session *gateway.Session, request *Join, _ []byte) (gateway.Reply, error) {
		own := gateway.StateOf[membership](session)
		own.Close()
		from, _ := netip.ParseAddrPort(session.Socket().RemoteAddr().String())
		*own = membership{t, &entry{Join: *request, host: session.HostID, from: from.Addr().Unmap()}}
		return gateway.Reply{Fields: t.join(own.entry, time.Now())}, nil
	})
	gateway.Handle(g, func(session *gateway.Session, _ *Rejoin, _ []byte) (gateway.Reply, error) {
		var next Lead
		if own := gateway.StateOf[membership](session); own.entry != nil {
			next = t.rejoin(own.entry, time.Now())
		}
		return gateway.Reply{Fields: next}, nil
	})
	gateway.Handle(g, func(session *gateway.Session, request *Finish, _ []byte) (gateway.Reply, error) {
		if own := gateway.StateOf[membership](session); own.entry != nil {
			t.finish(own.entry, request.HasAll, time.Now())
		}
		return gateway.Reply{}, nil
	})
}

func (t *tracker) join(e *entry, now time.Time) Lead {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	for _, earlier := range t.entries {
		// The reader's last fetch may have used another of its connections.
		if earlier.host == e.host && earlier.Own.Address == e.Own.Address {
			earlier.withdrawn = true
		}
	}
	t.entries = append(t.entries, e)
	return t.assign(e, now)
}

func (t *tracker) rejoin(e *entry, now time.Time) Lead {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if e.leader != nil {
		e.leader.withdrawn = true
	}
	return t.assign(e, now)
}

func (t *tracker) finish(e *entry, hasAll bool, now time.Time) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	e.leader, e.finished = nil, now
	e.withdrawn = e.withdrawn || !hasAll
}

// remove leaves its followers their leader, which they will find to be gone.
func (t *tracker) remove(e *entry) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	e.leader = nil
	t.entries = slices.DeleteFunc(t.entries, func(other *entry) bool { return other == e })
}

func (t *tracker) assign(e *entry, now time.Time) Lead {
	e.leader = nil
	e.leader = choose(t.entries, e, now)
	if e.leader == nil {
		return Lead{}
	}
	return e.leader.Own
}

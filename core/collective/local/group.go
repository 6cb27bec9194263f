// Package local moves a collective's data between members that share a host, through their regions of the arena.
//
// Each member of a group has a control block, which it writes and the others read. An offer, with the data of a small
// call, goes in one of its slots. A large call is an Exchange, whose progress goes in one of its lanes. The package
// sends nothing and never blocks: its owner polls it under one lock, and carries the wake-ups.
//
// Invariants:
//   - A member writes another's memory only where it has just read that member's piece of the same call.
//   - Once a member has quit, no write of another's can reach its caller's memory or a later call.
//   - A member's offers are numbered from 1, and are taken in that order whether they come in slots or in frames.
//   - What was read from another member counts only if that member was still in the call after the read.
//   - An exchange has all the memory that it needs before it is offered, so no exchange waits for another.
package local

import (
	"sync/atomic"
	"unsafe"

	"github.com/gradwire/gradwire/core/arena"
)

// Cores fetch cache lines in pairs, so words that change at different times are this far apart.
const lineBytes = 128

// control is a member's shared state in one group. All zeros is its first state.
type control struct {
	// attached is set once the member can read every other's control block.
	attached atomic.Bool
	_        [lineBytes - 4]byte
	// sleep is 0 while the member polls, and otherwise differs for each sleep.
	sleep atomic.Uint64
	_     [lineBytes - 8]byte

	lanes [laneCount]lane
	slots [slotCount]slot
}

const controlBytes = int(unsafe.Sizeof(control{}))

func controlAt(memory []byte) *control { return (*control)(unsafe.Pointer(&memory[0])) }

// Neighbor is the memory of another member, as an arena.View is.
type Neighbor interface {
	Resolve(ref arena.Ref, bytes int) ([]byte, error)
	ResolveWritable(ref arena.Ref, bytes int) ([]byte, error)
	Read(into []byte, address uint64) error
	PeerDirect() bool
	Close()
}

// member is what this one knows of a member.
type member struct {
	neighbor Neighbor
	control  *control
	// taken is the last of its offers that this member has taken, and acknowledged the same the other way.
	taken, acknowledged uint64
	woken               uint64 // the last sleep that it was woken from
}

// Group is one member's end of a group whose members share a host.
type Group struct {
	// OwnsCore says that each member has a core to itself.
	OwnsCore bool

	memory *Memory
	wake   func(member int)
	rank   int
	// salt is added to an offer's number to make its stamp. Reused memory thus cannot pass for this group's.
	salt    uint64
	members []member
	block   *arena.Block // behind own
	own     *control
	ready   bool
	sleeps  uint64

	slotted [slotCount]uint64 // the number of the offer in each slot

	exchanges []*Exchange // by lane
	idle      []*Exchange
	running   []*Exchange // most urgent first
	// unreadable is set once a member has failed to read this process, which stages its data from then on.
	unreadable bool
}

// NewGroup makes the member at a position. wake must end the sleep of the member that it is given.
func NewGroup(memory *Memory, id uint64, rank, members int, wake func(member int)) *Group {
	return &Group{memory: memory, wake: wake, rank: rank, salt: id, members: make([]member, members)}
}

// Open makes the control block, which the other members must Attach.
func (g *Group) Open() (_ arena.Ref, err error) {
	if g.block, err = g.memory.region.Reserve(controlBytes); err != nil {
		return 0, err
	}
	g.own = controlAt(g.block.Data)
	g.members[g.rank].control = g.own
	g.checkAttached()
	return g.block.Ref, nil
}

// Attach takes another member's control block, and ownership of neighbor. If that fails, the group is never Ready.
func (g *Group) Attach(position int, neighbor Neighbor, ref arena.Ref) {
	block, err := neighbor.ResolveWritable(ref, controlBytes)
	if err != nil || ref%lineBytes != 0 || g.members[position].control != nil {
		neighbor.Close()
		return
	}
	g.members[position].neighbor = neighbor
	g.members[position].control = controlAt(block)
	g.checkAttached()
}

func (g *Group) checkAttached() {
	for i := range g.members {
		if g.members[i].control == nil {
			return
		}
	}
	g.own.attached.Store(true)
}

// Ready reports whether every member can read every other. Until then there are no slots or exchanges.
func (g *Group) Ready() bool {
	for i := 0; !g.ready && i < len(g.members); i++ {
		if other := g.members[i].control; other == nil || !other.attached.Load() {
			return false
		}
	}
	g.ready = true
	return true
}

// Arm asks the others for a wake-up. It returns false if there is work already, and the caller must not sleep.
//
// No wake-up is lost: a sleeper stores its word and then reads what the others have published, while they publish and
// then read the word. The atomics are sequentially consistent, so one side sees the other.
func (g *Group) Arm() bool {
	if g.own == nil {
		return true
	}
	g.sleeps++
	g.own.sleep.Store(g.sleeps)
	for position := range g.members {
		if g.nextSlot(position) != nil {
			return false
		}
	}
	for _, x := range g.running {
		if x.hasWork() {
			return false
		}
	}
	return true
}

// Disarm spares the others the cost of waking this member.
func (g *Group) Disarm() {
	if g.own != nil && g.own.sleep.Load() != 0 {
		g.own.sleep.Store(0)
	}
}

// wakeSleepers follows whatever this member publishes.
func (g *Group) wakeSleepers() {
	for position := range g.members {
		other := &g.members[position]
		if sleep := other.control.sleep.Load(); sleep != 0 && sleep != other.woken && position != g.rank {
			other.woken = sleep
			g.wake(position)
		}
	}
}

// Quit withdraws this member from every exchange, which frees the caller's memory. Only Close may follow.
// The control block stays, since the others may have yet to read its slots.
func (g *Group) Quit() {
	for _, x := range g.exchanges {
		if x.inUse {
			x.quit()
		}
	}
	g.running, g.exchanges, g.idle = nil, nil, nil
	g.Disarm()
	for _, other := range g.members {
		if other.neighbor != nil {
			other.neighbor.Close()
		}
	}
	g.members = nil
}

// Close lets go of the control block. If another member may yet read it, its memory is never used again.
func (g *Group) Close(mayBeRead bool) {
	if g.own == nil {
		return
	}
	if mayBeRead {
		g.block.Pin()
	}
	g.block.Free()
	g.own = nil
}

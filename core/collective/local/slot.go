package local

import (
	"encoding/binary"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// SmallBytes is the data that a slot is made for. Beyond it an exchange is faster, since members share the folding.
	SmallBytes = 16 << 10
	// Two slots serve blocking calls for ever: a member's offer acknowledges the others' offers of the call before.
	slotCount = 2
	slotBytes = SmallBytes + 4<<10

	slotHeaderBytes = 12
	extentBytes     = 4
	payloadAlign    = 64
)

// slot holds one offer. Its body has the extent of each member's payload, then Meta, then the payloads. So the stamp
// that a reader polls brings the rest of a short offer in the same cache line.
type slot struct {
	stamp            atomic.Uint64 // written last
	flags, metaBytes uint16
	body             [slotBytes - slotHeaderBytes]byte
}

// Offer announces a call to one member.
type Offer struct {
	Number        uint64
	Flags         uint16
	Meta, Payload []byte
}

// Taken is the number up to which this member has taken every other's offers. Its own offers must carry that.
func (g *Group) Taken() uint64 {
	least := ^uint64(0)
	for position := range g.members {
		if position != g.rank {
			least = min(least, g.members[position].taken)
		}
	}
	return least
}

// Took records another member's offer, and what Taken was there. It fails for an offer out of turn.
func (g *Group) Took(position int, number, acknowledged uint64) error {
	other := &g.members[position]
	if number != other.taken+1 {
		return wire.Malformed("offer %d followed offer %d", number, other.taken)
	}
	other.taken = number
	other.acknowledged = acknowledged
	return nil
}

// Publish puts an offer in a slot, with a payload for each member. If it returns false the slot is in use
// or too small, and the offer must go in frames.
func (g *Group) Publish(number uint64, flags uint16, meta []byte, payloads [][]byte) bool {
	index := number % slotCount
	metaStart := extentBytes * len(g.members)
	if !g.Ready() || !g.isAcknowledged(g.slotted[index]) || g.layOut(nil, metaStart+len(meta), payloads) > len(slot{}.body) {
		return false
	}
	s := &g.own.slots[index]
	g.layOut(s, metaStart+len(meta), payloads)
	copy(s.body[metaStart:], meta)
	s.flags = flags
	s.metaBytes = uint16(len(meta))
	s.stamp.Store(g.salt + number)
	g.slotted[index] = number
	g.wakeSleepers()
	return true
}

func (g *Group) isAcknowledged(number uint64) bool {
	for position := range g.members {
		if position != g.rank && g.members[position].acknowledged < number {
			return false
		}
	}
	return true
}

// layOut places the payloads after end, and returns where they end. It writes them too, unless s is nil.
// A payload that is the same as the one before is written once.
func (g *Group) layOut(s *slot, end int, payloads [][]byte) int {
	var last []byte
	for position := range g.members {
		var payload []byte
		if position != g.rank {
			payload = payloads[position]
		}
		if len(payload) > 0 && !tensor.Same(payload, last) {
			last = payload
			end = alignUp(slotHeaderBytes+end, payloadAlign) - slotHeaderBytes + len(payload)
			if s != nil {
				copy(s.body[end-len(payload):], payload)
			}
		}
		if s != nil {
			binary.LittleEndian.PutUint32(s.body[extentBytes*position:], uint32(end-len(payload))<<16|uint32(len(payload)))
		}
	}
	return end
}

func alignUp(bytes, alignment int) int { return (bytes + alignment - 1) &^ (alignment - 1) }

// nextSlot is nil unless another member's next offer is in a slot.
func (g *Group) nextSlot(position int) *slot {
	other := &g.members[position]
	if position == g.rank || other.control == nil {
		return nil
	}
	number := other.taken + 1
	if s := &other.control.slots[number%slotCount]; s.stamp.Load() == g.salt+number {
		return s
	}
	return nil
}

// AwaitSlots reports whether every other member's next offer is in a slot, after at most that many polls in vain.
func (g *Group) AwaitSlots(polls int) bool {
	for position := range g.members {
		for position != g.rank && g.nextSlot(position) == nil {
			if polls--; polls <= 0 {
				return false
			}
		}
	}
	return true
}

// Peek finds a member's next offer, if it is in a slot. The slot is lent until this member's next offer.
func (g *Group) Peek(position int, offer *Offer) (found bool, err error) {
	s := g.nextSlot(position)
	if s == nil {
		return false, nil
	}
	extent := binary.LittleEndian.Uint32(s.body[extentBytes*g.rank:])
	start, bytes := int(extent>>16), int(extent&0xffff)
	metaStart, metaBytes := extentBytes*len(g.members), int(s.metaBytes)
	if start+bytes > len(s.body) || metaStart+metaBytes > len(s.body) {
		return false, wire.Malformed("an offer runs past the end of its slot")
	}
	if len(g.members) == 2 {
		buffer.Claim(s.body[start:][:bytes])
	}
	*offer = Offer{g.members[position].taken + 1, s.flags, s.body[metaStart:][:metaBytes], s.body[start:][:bytes]}
	return true, nil
}

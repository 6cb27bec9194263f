package worker

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// clipper finds the global norms that max_grad_norm needs, one at a time. A norm covers one round of every key that
// is clipped. It is measured once this worker has pushed them all, has skipped the rest, or has ended its step.
//
// Every member does this, and gets the same bits, so the servers need no particular one of them to survive.
type clipper struct {
	// keys have had max_grad_norm at some time. The first ready of them need no further push for the next norm.
	keys  []*entry
	ready int
	inUse atomic.Bool // keys is not empty, for those who lack the lock
	// step is the first whose rounds may yet need a norm. A newcomer starts at 0 too, since it may outlive all the others.
	step    uint32
	current *measurement // or nil
}

// clipped is a key's part of that.
type clipped struct {
	listed bool // in clipper.keys
	// unmeasured has the rounds of this worker's pushes that have yet to be measured, and next follows the last that was.
	unmeasured []protocol.Round
	next       protocol.Round
}

// measurement is one norm: a Measure to every part, and then a Clip to those that hold a gradient.
type measurement struct {
	parts []measuredPart
	// The requests have consecutive tickets, from first.
	first    uint64
	owed     int
	clipping bool
	// By the replies so far, no step before resume needs another norm.
	resume   uint32
	stranded error
}

type measuredPart struct {
	channel *channel
	round   protocol.Round
	reply   protocol.Measured
}

// noteSettings follows every change of a key's optimizer.
func (e *entry) noteSettings() {
	c := &e.store.clipper
	c.ready = 0
	if e.settings.Clips() && !e.clipped.listed && !e.async() {
		e.clipped.listed = true
		c.keys = append(c.keys, e)
		c.inUse.Store(true)
	}
}

// notePush follows the start of a push that is clipped.
func (e *entry) notePush(round protocol.Round) {
	if !round.Before(e.clipped.next) {
		e.clipped.unmeasured = append(e.clipped.unmeasured, round)
	}
	e.store.measure()
}

// skipTo forgets the pushes to earlier rounds.
func (c *clipped) skipTo(next protocol.Round) {
	c.unmeasured = slices.DeleteFunc(c.unmeasured, func(round protocol.Round) bool { return round.Before(next) })
	c.next = protocol.Later(c.next, next)
}

// unpushed returns a key whose push the next norm waits for, or nil.
func (c *clipper) unpushed() *entry {
	for ; c.ready < len(c.keys); c.ready++ {
		if key := c.keys[c.ready]; key.settings.Clips() && len(key.clipped.unmeasured) == 0 {
			return key
		}
	}
	return nil
}

// explain says why a pull of a key may be waiting for this worker itself.
func (c *clipper) explain(pulled *entry) string {
	if len(pulled.clipped.unmeasured) == 0 || c.unpushed() == nil {
		return ""
	}
	return fmt.Sprintf(" (max_grad_norm needs a push of key %s too; push all such keys or call send_barrier, and then wait)", c.unpushed().name)
}

// measure begins the next measurement, if its time has come.
func (s *Store) measure() {
	c := &s.clipper
	if len(c.keys) == 0 || c.current != nil || s.abandoned {
		return
	}
	m, stepEnded := measurement{resume: s.step}, c.step < s.step
	if !stepEnded && c.unpushed() != nil || slices.ContainsFunc(c.keys, func(key *entry) bool { return !key.usable() }) {
		return
	}
	slices.SortFunc(c.keys, func(a, b *entry) int { return cmp.Compare(a.layout.ID, b.layout.ID) })
	c.ready = 0
	for _, key := range c.keys {
		round := protocol.Later(key.clipped.next, protocol.Round{Step: c.step})
		if own := key.clipped.unmeasured; len(own) > 0 && own[0].Step <= c.step {
			round = own[0]
		} else if !stepEnded {
			continue
		}
		key.clipped.skipTo(round.Next())
		for i := range key.channels {
			m.parts = append(m.parts, measuredPart{channel: &key.channels[i], round: round})
		}
	}
	if len(m.parts) > 0 {
		c.current = new(m)
		s.askParts(func(part *measuredPart) protocol.Message { return &protocol.Measure{Round: part.round} })
	}
}

func (s *Store) askParts(request func(*measuredPart) protocol.Message) {
	m := s.clipper.current
	m.first, m.owed = s.tickets+1, len(m.parts)
	for i := range m.parts {
		m.parts[i].channel.request(s.newTicket(), request(&m.parts[i]))
	}
}

// partOf returns the part that a ticket of the present measurement went to, or nil.
func (c *clipper) partOf(ticket uint64) *measuredPart {
	if m := c.current; m != nil && ticket-m.first < uint64(len(m.parts)) {
		return &m.parts[ticket-m.first]
	}
	return nil
}

func (s *Store) takeMeasured(part *measuredPart, reply protocol.Message) error {
	m := s.clipper.current
	switch reply := reply.(type) {
	case *protocol.Measured:
		part.reply = *reply
	case *protocol.Done:
		m.stranded = cmp.Or(m.stranded, reply.Refusal)
	default:
		return wire.Malformed("a part of key %s answered a question about its norm with %T", part.channel.key.name, reply)
	}
	m.owed--
	if m.owed == 0 && (m.clipping || !s.sendNorm()) {
		s.endMeasurement()
	}
	return nil
}

// sendNorm follows the last Measured. It reports whether any part needed the norm.
func (s *Store) sendNorm() bool {
	m := s.clipper.current
	if at := slices.IndexFunc(m.parts, inStage(protocol.Passed)); at >= 0 {
		m.resume = min(m.resume, m.parts[at].reply.Round.Step)
		return false
	}
	for i := range m.parts {
		m.resume = min(m.resume, max(m.parts[i].reply.Round.Step, s.clipper.step+1))
	}
	m.parts = slices.DeleteFunc(m.parts, inStage(protocol.Empty))
	if len(m.parts) == 0 {
		return false
	}
	var norm float64
	switch at := slices.IndexFunc(m.parts, inStage(protocol.Clipped)); {
	case at >= 0:
		norm = m.parts[at].reply.Value
	case m.stranded != nil:
		s.Fail(fmt.Errorf("the gradient of key %s cannot be clipped: %w", m.parts[0].channel.key.name, m.stranded))
		return false
	default:
		for i := range m.parts {
			norm += m.parts[i].reply.Value
		}
		norm = math.Sqrt(norm)
	}
	m.clipping = true
	m.resume = s.clipper.step
	s.askParts(func(part *measuredPart) protocol.Message { return &protocol.Clip{Round: part.round, Norm: norm} })
	return true
}

func inStage(stage protocol.Stage) func(measuredPart) bool {
	return func(part measuredPart) bool { return part.reply.Stage == stage }
}

// endMeasurement leaves a step once it has found a turn that nobody pushed to, since others may have pushed more often.
func (s *Store) endMeasurement() {
	c := &s.clipper
	inStep := func(key *entry) bool {
		return len(key.clipped.unmeasured) > 0 && key.clipped.unmeasured[0].Step <= c.step
	}
	if m := c.current; m.resume > c.step && !slices.ContainsFunc(c.keys, inStep) {
		c.step = m.resume
		for _, key := range c.keys {
			key.clipped.skipTo(protocol.Round{Step: c.step})
		}
		c.ready = 0
	}
	c.current = nil
	s.measure()
}

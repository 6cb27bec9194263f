package replica

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
)

// primary is the role of the copy that proposes and commits.
type primary struct {
	*replica
	others []*progress
	ready  bool // State.Ready has been called in this epoch
}

// progress is what a primary knows of one other copy.
type progress struct {
	primary *primary
	session session
	role    role
	// since is the version of the map in which the primary began to lead the copy. An older greeting is for an earlier session.
	since uint32
	phase phase
	probe bool // one is due

	// counts is set if commits wait for the copy: it is a backup, or a learner whose fill has all been sent.
	counts bool
	// confirmed is set once a copy that counts has acknowledged in this session, so its log is a prefix of the primary's.
	confirmed bool
	// A learner is filled once it has the record filledAt, where the log ended when its fill did. What was applied here
	// is not enough, since an earlier primary may have committed more.
	filledAt uint64
	reported bool // by State.Filled

	acked, sent uint64 // the last record that it has, and that was sent whole
	told        uint64 // the last that it knows to be committed
	cutter      cutter
}

type phase uint8

const (
	unheard phase = iota // it has yet to greet
	greeted              // it has yet to be sent kindBegin
	begun
)

func (p *primary) remap(copies *scheduler.Partition, newEpoch bool) error {
	p.ready = p.ready && !newEpoch
	p.others = slices.DeleteFunc(p.others, func(other *progress) bool {
		gone := !roleOf(other.session.to, copies).continues(other.role)
		if gone {
			other.close()
		}
		return gone
	})
	for _, backup := range copies.Backups {
		if other := p.lead(backup, role{inSync: true}); !other.counts {
			return errNotFilled(p.partition, backup)
		}
	}
	for _, learner := range copies.Learners {
		p.lead(learner.Copy, role{learns: true, since: learner.Since})
	}
	return nil
}

func (p *primary) find(place Place) *progress {
	for _, other := range p.others {
		if other.session.to == place {
			return other
		}
	}
	return nil
}

func (p *primary) lead(place Place, as role) *progress {
	other := p.find(place)
	if other == nil {
		other = &progress{primary: p, since: p.log.version, counts: as.inSync}
		other.session = session{to: place, partition: p.partition, source: other}
		p.others = append(p.others, other)
	}
	other.role = as
	if other.phase == unheard {
		other.probe = true
		other.wake()
	}
	return other
}

func (p *primary) propose(e *entry) {
	p.tail.Push(e)
	if !p.wakeBackups() {
		p.log.mark(p.replica)
	}
}

// wakeBackups reports whether there are any.
func (p *primary) wakeBackups() (found bool) {
	for _, other := range p.others {
		if other.counts {
			found = true
			other.wake()
		}
	}
	return found
}

func (p *primary) receive(from Place, frame *wire.Frame) error {
	other := p.find(from)
	switch {
	case other == nil:
	case frame.Kind == kindHello && other.phase == unheard:
		return other.takeHello(frame)
	case frame.Kind == kindAck && other.phase == begun && frame.Ticket == other.session.id:
		return other.takeAck(frame)
	}
	return nil
}

// committable is the last record that every copy that counts has.
func (p *primary) committable() uint64 {
	last := p.last()
	for _, other := range p.others {
		if other.counts {
			last = min(last, other.acked)
		}
	}
	return last
}

func (p *primary) advance() {
	l, before := p.log, p.applied
	for p.applied < p.committable() {
		if f := l.fill; f != nil && f.learner.primary == p && !f.admit(p.at(p.applied+1)) {
			break
		}
		if !p.applyNext() {
			return
		}
	}
	if p.applied > before {
		p.wakeBackups()
	}
	reconciled := true
	for _, other := range p.others {
		reconciled = reconciled && (other.confirmed || !other.counts)
		if other.confirmed && other.role.learns && other.acked >= other.filledAt && !other.reported && !l.stopped {
			other.reported = true
			l.state.Filled(p.partition, scheduler.Learner{Copy: other.session.to, Since: other.role.since})
		}
	}
	if !p.ready && reconciled && p.tail.Len() == 0 && !l.stopped {
		p.ready = true
		l.state.Ready(p.partition)
	}
}

// startFill starts one, if a learner is waiting for it.
func (p *primary) startFill() {
	for _, other := range p.others {
		if !other.counts && other.phase != unheard {
			p.log.fill = newFill(other)
			other.wake()
			return
		}
	}
}

func (p *primary) close() {
	for _, other := range p.others {
		other.close()
	}
}

func (o *progress) wake() { o.primary.log.outbox.wake(&o.session) }

// fill is nil unless this copy's is running.
func (o *progress) fill() *fill {
	if f := o.primary.log.fill; f != nil && f.learner == o {
		return f
	}
	return nil
}

func (o *progress) takeHello(frame *wire.Frame) error {
	p := o.primary
	greeting, err := readHello(frame)
	if err != nil || greeting.version < o.since || frame.Ticket > uint64(p.log.version) {
		return err // One of the two has yet to hear a map, and greets again when it does.
	}
	if o.counts && greeting.last < p.applied {
		return wire.Malformed("a backup of partition %d has %d records, and %d are committed", p.partition, greeting.last, p.applied)
	}
	o.session.id = frame.Ticket
	o.phase = greeted
	o.acked = min(greeting.last, p.last())
	o.sent = o.acked
	o.wake()
	p.log.mark(p.replica)
	return nil
}

func (o *progress) takeAck(frame *wire.Frame) error {
	p := o.primary
	has, err := readAck(frame)
	switch {
	case err != nil:
		return err
	case has.whole && (!o.counts || has.last < o.acked || has.last > o.sent):
		return wire.Malformed("a copy of partition %d acknowledged record %d out of turn", p.partition, has.last)
	case has.whole:
		o.confirmed = true
		o.acked = has.last
		p.log.mark(p.replica)
	case o.fill() != nil:
		o.fill().acked = has.fillBytes
		o.wake()
	}
	return nil
}

// next implements source.
func (o *progress) next(frame *wire.Frame, fields wire.Fields) (memory *buffer.Buffer, ready bool) {
	p := o.primary
	switch {
	case o.phase == unheard && o.probe:
		o.probe = false
		frame.Kind = kindProbe
		frame.Meta = fields
	case o.phase == greeted:
		o.phase = begun
		encodePosition(frame, fields, kindBegin, o.acked)
	case o.fill() != nil:
		return o.fill().next(frame, fields)
	case o.phase == unheard || !o.counts:
		return nil, false
	case o.sent < p.last():
		return o.nextOfRecord(frame, fields), true
	case o.told < p.applied:
		o.told = p.applied
		encodePosition(frame, fields, kindCommit, p.applied)
	default:
		return nil, false
	}
	return nil, true
}

func (o *progress) nextOfRecord(frame *wire.Frame, fields wire.Fields) *buffer.Buffer {
	p := o.primary
	memory, done := o.cutter.next(frame, fields, kindAppend, &p.at(o.sent+1).Record, p.applied)
	if frame.Kind == kindAppend {
		o.told = p.applied
	}
	if done {
		o.sent++
	}
	return memory
}

// finishFill makes commits wait for the learner, which has been sent all that is applied here.
func (o *progress) finishFill(frame *wire.Frame, fields wire.Fields) {
	p := o.primary
	o.fill().close()
	o.counts = true
	o.filledAt = p.last()
	o.acked, o.sent, o.told = p.applied, p.applied, p.applied
	encodePosition(frame, fields, kindFilled, p.applied)
	p.log.mark(p.replica)
}

func (o *progress) close() {
	if f := o.fill(); f != nil {
		f.close()
	}
	o.primary.log.outbox.remove(&o.session)
}

package replica

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
)

// follower is the role of a backup or a learner, for as long as its primary stays the same.
type follower struct {
	*replica
	session   session
	begun     bool
	helloDue  bool
	ackDue    bool
	committed uint64
	assembler assembler
	paused    bool // by the Pacer

	// A learner's:
	fillBytes int
	learning  uint64   // the object of the latest record
	restorer  Restorer // of the object whose snapshot is arriving
}

func newFollower(r *replica, primary Place) *follower {
	f := &follower{replica: r}
	f.session = session{to: primary, partition: r.partition, id: uint64(r.log.version), source: f}
	return f
}

func (f *follower) greet() {
	if !f.begun {
		f.helloDue = true
		f.log.outbox.wake(&f.session)
	}
}

func (f *follower) acknowledge() {
	f.ackDue = true
	f.log.outbox.wake(&f.session)
}

// next implements source.
func (f *follower) next(frame *wire.Frame, fields wire.Fields) (memory *buffer.Buffer, ready bool) {
	switch {
	case f.helloDue:
		f.helloDue = false
		hello{version: f.log.version, last: f.last()}.encode(frame, fields)
	case f.ackDue && !f.paused:
		f.ackDue = false
		ack{whole: f.whole, last: f.last(), fillBytes: f.fillBytes}.encode(frame, fields)
	default:
		return nil, false
	}
	return nil, true
}

func (f *follower) receive(from Place, frame *wire.Frame) error {
	switch {
	case from != f.session.to || frame.Kind < kindProbe:
		return nil
	case frame.Kind == kindProbe:
		f.greet()
		return nil
	case frame.Ticket != f.session.id:
		return nil
	case f.begun == (frame.Kind == kindBegin) || frame.Kind > kindMore:
		return f.outOfTurn(frame.Kind)
	case frame.Kind < kindAppend:
		return f.takePosition(frame)
	}
	return f.takeRecord(frame)
}

func (f *follower) outOfTurn(kind uint8) error {
	return wire.Malformed("a frame of kind %d is out of turn in the log of partition %d", kind, f.partition)
}

func (f *follower) takePosition(frame *wire.Frame) error {
	position, err := readPosition(frame)
	switch {
	case err != nil:
		return err
	case frame.Kind == kindCommit:
		return f.commit(position)
	case frame.Kind == kindBegin && position >= f.applied && position <= f.last():
		f.begun = true
		f.cut(position)
	case frame.Kind == kindFilled && !f.whole && f.restorer == nil:
		f.whole = true
		f.applied = position
	default:
		return f.outOfTurn(frame.Kind)
	}
	f.acknowledge()
	return nil
}

func (f *follower) commit(last uint64) error {
	if last > f.last() {
		return wire.Malformed("record %d of partition %d was committed without this backup", last, f.partition)
	}
	f.committed = last
	f.log.mark(f.replica)
	return nil
}

func (f *follower) advance() {
	for !f.mustWait() && f.applied < f.committed {
		if !f.applyNext() {
			return
		}
	}
}

func (f *follower) takeRecord(frame *wire.Frame) error {
	l, a := f.log, &f.assembler
	meta, err := a.check(frame, &l.entries)
	if err != nil {
		return err
	}
	if f.whole != (a.kind == kindAppend) || (a.kind == kindPiece || a.kind == kindEnd) && f.restorer == nil {
		return f.outOfTurn(a.kind)
	}
	if !f.whole {
		f.fillBytes += frameBytes(frame)
		f.acknowledge()
	}
	e, err := a.add(meta, frame.Payload, l.entries.pool)
	if !l.check(f.partition, err) || e == nil {
		return nil
	}
	if f.whole {
		f.tail.Push(e)
		f.acknowledge()
		return f.commit(a.committed)
	}
	f.learning = e.Object
	if l.check(f.partition, f.learn(a.kind, e.Record)) {
		f.mustWait()
	}
	l.entries.free(e)
	return nil
}

// learn takes one record of a fill. All are of committed state, so none waits.
func (f *follower) learn(kind uint8, record Record) (err error) {
	switch kind {
	case kindReplay:
		err = f.log.state.Apply(f.partition, record, nil)
	case kindHead:
		f.restorer, err = f.log.state.Restore(f.partition, record)
	case kindPiece:
		var data []byte
		if len(record.Payload) > 0 {
			data = record.Payload[0].Data
		}
		err = f.restorer.Add(record.Meta, data)
	case kindEnd:
		err = f.restorer.Finish()
		f.restorer = nil
	}
	return err
}

func (f *follower) close() {
	f.log.entries.free(f.assembler.entry)
	f.assembler = assembler{}
	f.log.outbox.remove(&f.session)
}

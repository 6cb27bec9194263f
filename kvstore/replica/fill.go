package replica

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

// Limits bound a fill's memory, which passes each by at most what one record adds.
type Limits struct {
	BacklogBytes int // of committed records that the learner has yet to be sent
	CopiedBytes  int // that the open snapshot holds
	// A fill's unacknowledged frames take half of the link's window, and at least MinWindowBytes. Half keeps an idle link
	// busy, and leaves the rest to training on a busy one.
	MinWindowBytes int
}

// DefaultLimits are those of each new Log. Only the simulator changes them, so that small jobs reach them.
var DefaultLimits = Limits{BacklogBytes: 128 << 20, CopiedBytes: 64 << 20, MinWindowBytes: 2 * wire.MaxPayloadBytes}

// fill sends a learner a snapshot of each object in turn, and the records of each object that commit after its snapshot.
// Commits do not wait for the learner. They wait only for room, which the fill makes by sending, so it always ends.
type fill struct {
	log     *Log
	learner *progress

	// The objects whose turn has not come. Their records are left out, since their snapshots will reflect them.
	order   []uint64
	waiting map[uint64]bool
	// body is the open snapshot, if any, which is of object.
	body   Snapshot
	object uint64

	backlog      fifo.Queue[*entry]
	backlogBytes int
	// room is what backlogBytes may reach for now. It grows as a snapshot is sent, so that commits slow down instead of
	// stopping for the rest of it. It shrinks while the fill waits for the backlog, so that the learner gains on the log.
	room int
	// lead is by how many bytes the backlog is ahead of the snapshots, while both have something to send.
	lead int

	sending     *entry
	kind        uint8
	cutter      cutter
	sent, acked int // bytes
}

func newFill(learner *progress) *fill {
	l := learner.primary.log
	f := &fill{log: l, learner: learner, order: l.state.Objects(learner.session.partition), waiting: map[uint64]bool{}, room: l.limits.BacklogBytes / 2}
	for _, object := range f.order {
		f.waiting[object] = true
	}
	return f
}

func (f *fill) copied() int {
	if f.body == nil {
		return 0
	}
	return f.body.Copied()
}

func (f *fill) bytes() int { return f.backlogBytes + f.copied() }

// admit takes a record that is about to be applied, or returns false if that must wait.
func (f *fill) admit(e *entry) bool {
	if f.waiting[e.Object] {
		return true
	}
	if f.backlogBytes >= f.room || f.copied() >= f.log.limits.CopiedBytes {
		return false
	}
	f.backlog.Push(f.log.entries.share(e))
	f.backlogBytes += e.bytes()
	f.learner.wake()
	return true
}

func (f *fill) next(frame *wire.Frame, fields wire.Fields) (*buffer.Buffer, bool) {
	l, p := f.log, f.learner.primary
	if f.sent-f.acked >= max(l.limits.MinWindowBytes, l.network.WindowBytes(f.learner.session.to)/2) {
		return nil, false
	}
	for f.sending == nil {
		if f.body == nil && len(f.order) == 0 && f.backlog.Len() == 0 {
			f.learner.finishFill(frame, fields)
			return nil, true
		}
		if f.mustWait() || !l.check(p.partition, f.choose()) {
			return nil, false
		}
		if p.tail.Len() > 0 {
			l.mark(p.replica) // There may be room now.
		}
	}
	memory, done := f.cutter.next(frame, fields, f.kind, &f.sending.Record, 0)
	f.sent += frameBytes(frame)
	if done {
		l.entries.free(f.sending)
		f.sending = nil
	}
	return memory, true
}

// choose finds the next record to send, or passes over an object that has been dropped.
func (f *fill) choose() (err error) {
	// The records of an object follow the whole of its snapshot.
	canReplay := f.backlog.Len() > 0 && (f.body == nil || (*f.backlog.At(0)).Object != f.object)
	canCopy := f.body != nil || len(f.order) > 0 && f.backlogBytes <= f.log.limits.BacklogBytes/2
	if !canReplay || !canCopy {
		f.lead = 0
	}
	if canReplay && f.lead <= 0 {
		f.send(kindReplay, f.backlog.Pop())
		bytes := f.sending.bytes()
		f.backlogBytes -= bytes
		f.lead += bytes
		if !canCopy {
			f.room -= bytes / 2
		}
		return nil
	}
	if f.body == nil {
		err = f.openSnapshot()
	} else {
		err = f.readSnapshot()
	}
	if f.sending != nil {
		f.lead -= f.sending.bytes()
	}
	return err
}

func (f *fill) send(kind uint8, e *entry) { f.kind, f.sending = kind, e }

func (f *fill) openSnapshot() error {
	f.object = f.order[0]
	f.order = f.order[1:]
	delete(f.waiting, f.object)
	head, body, found, err := f.log.state.Snapshot(f.learner.session.partition, f.object)
	if err != nil || !found {
		return err
	}
	head.Object = f.object
	f.body = body
	f.room = f.log.limits.BacklogBytes / 2
	f.send(kindHead, f.log.entries.adopt(head))
	return nil
}

func (f *fill) readSnapshot() error {
	meta, data, err := f.body.Next()
	if err != nil {
		return err
	}
	f.room = int(float64(f.log.limits.BacklogBytes/2) * (1 + f.body.Progress()))
	f.send(kindPiece, f.log.entries.adopt(Record{Object: f.object, Meta: meta}))
	if data != nil {
		f.sending.Payload = append(f.sending.Payload, data)
	}
	if meta == nil {
		f.kind = kindEnd
		f.body.Close()
		f.body = nil
	}
	return nil
}

// close lets the next fill start.
func (f *fill) close() {
	if f.body != nil {
		f.body.Close()
	}
	f.log.entries.free(f.sending)
	f.log.entries.freeAll(&f.backlog)
	f.log.fill = nil
}

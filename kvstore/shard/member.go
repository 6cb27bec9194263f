package shard

import (
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// member is what a shard has from one worker process, and what it owes it.
type member struct {
	position, incarnation int
	// deposited is set for one that stands for a process that has left, whose pushes all count.
	deposited bool

	// pulls are answered in order, and answered counts the pieces of the oldest that have gone.
	pulls    fifo.Queue[pull]
	answered int
	// woken is set from a Readable until a Writable finds nothing. begun is set once the oldest pull has had its first.
	woken, begun bool
	// untaken has the bounds of the pulls that have been answered, and that a new epoch could have it ask again.
	untaken fifo.Queue[protocol.Round]
	// asking has the ids of a pull of rows, until its last message.
	asking []int64

	// rule is that of the latest push to begin. arriving is that push, if it is being collected whole.
	rule     rule
	arriving *push
	// credit is what the member has earned, and told what it knows of.
	credit, told protocol.Credit

	// In a synchronous store: the pushes that have arrived, and whether it has been told that no more can close.
	pushes   uint64
	stranded bool
	// kept is the round after its last push. It keeps that push until it is told that the round has committed.
	kept protocol.Round
	// progress is nil unless the store is asynchronous. A shard has a member for each worker, so its size counts.
	progress *progress
}

func (s *scope) newMember(position int) *member {
	m := &member{position: position}
	if s.group.Async {
		m.progress = new(progress)
	}
	return m
}

type pull struct {
	// bound is the first round that it does not wait for.
	bound    protocol.Round
	priority int32
	byRows   bool
	ids      []int64
	// The rows of the answer's first fetchedFrames pieces have been brought from the disk.
	fetchedFrames int
	fetch         table.Fetch
}

func (m *member) session() protocol.Session {
	return protocol.Session{Member: m.position, Incarnation: m.incarnation}
}

// owedCredit reports whether the member needs credit that no answer is about to carry.
// Answers carry it too, so a member that pulls every round is seldom sent any.
func (m *member) owedCredit() bool {
	return m.credit.Released > m.told.Released ||
		m.credit.Closed > m.told.Closed && m.pushes-m.told.Closed >= protocol.MaxOpenRounds ||
		m.credit.Committed != m.told.Committed && m.told.Committed.Before(m.kept)
}

func (m *member) oldestPull() *pull { return m.pulls.At(0) }

// needs returns the range of chunks that the oldest pull's next piece may read.
func (m *member) needs(chunks int) (first, last int) {
	if m.oldestPull().byRows {
		return 0, chunks - 1
	}
	return m.answered, m.answered
}

func (m *member) finishPull() {
	m.pulls.Pop()
	m.answered = 0
	m.woken, m.begun = false, false
}

func (m *member) dropPulls() {
	for m.pulls.Len() > 0 {
		m.finishPull()
	}
	m.untaken = fifo.Queue[protocol.Round]{}
}

// retire drops what the process left unfinished.
func (m *member) retire() {
	m.dropPulls()
	m.arriving.release()
	m.arriving = nil
}

// heldChunk is a copy of one pushed chunk.
type heldChunk struct {
	*buffer.Buffer
	encoding protocol.Encoding
}

// fate says whether a push counts.
type fate uint8

const (
	undecided fate = iota
	counts
	dropped
)

// push is a contribution, or a part of one, that a shard is holding.
type push struct {
	from  *member
	round protocol.Round
	rule  rule
	fate  fate
	// It has rows, or else chunks. The first folded of those have been added to the round.
	byRows bool
	rows   storage.RowPush
	chunks []heldChunk
	folded int
}

// release does nothing for nil, and may be called again.
func (p *push) release() {
	if p == nil {
		return
	}
	for _, held := range p.chunks {
		held.Release()
	}
	clear(p.chunks)
	p.rows.Release()
}

func (s *scope) typeOf(encoding protocol.Encoding) tensor.DType {
	if encoding == protocol.Plain {
		return s.layout.Spec.DType
	}
	return s.layout.Spec.DType.Accumulator()
}

// hold copies a pushed chunk. The copy is empty if the shard has failed.
func (s *scope) hold(pushed *protocol.Push) heldChunk {
	held, err := s.group.Pool.Copy(pushed.Data)
	s.check(err)
	return heldChunk{held, pushed.Encoding}
}

// accumulate adds pushed data to a sum of the accumulator's type, which it makes if there is none.
func (s *scope) accumulate(sum **buffer.Buffer, chunk int, data []byte, encoding protocol.Encoding, codec *compress.Settings) {
	first := *sum == nil
	if first {
		var err error
		*sum, err = s.group.Pool.Get(s.layout.Grid.Length(s.part.First+chunk) * s.layout.Spec.DType.Accumulator().Size())
		if !s.check(err) {
			return
		}
	}
	switch into := (*sum).Data; {
	case encoding == protocol.Compressed:
		span := s.group.Trace.Begin(trace.Updates, s.layout.Name, "decode").Chunk(s.part.First + chunk).Bytes(len(into))
		if first {
			clear(into)
		}
		s.check(codec.Add(tensor.View[float32](into), data))
		span.End(nil)
	case first:
		reduce.Widen(s.typeOf(encoding), into, data)
	default:
		reduce.Accumulate(s.typeOf(encoding), into, data)
	}
}

// fold is accumulate for a held chunk, which it empties. The first one becomes the sum, if it is of the right type.
func (s *scope) fold(sum **buffer.Buffer, chunk int, held *heldChunk, codec *compress.Settings) {
	if *sum == nil && held.encoding != protocol.Compressed && !s.typeOf(held.encoding).IsHalf() {
		*sum = held.Buffer
	} else {
		s.accumulate(sum, chunk, held.Data, held.encoding, codec)
		held.Release()
	}
	*held = heldChunk{}
}

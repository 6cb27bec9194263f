package shm

import (
	"bytes"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	// windowBytes bounds the payloads that a link refers to. A short window keeps staged ones in cache, and lets
	// a more urgent frame overtake soon.
	windowBytes = 1 << 20
	// A shorter payload is staged even if the peer could fetch it, since its lender then need not wait for the peer.
	minFetchedBytes = 64 << 10
)

// loan is a payload that an unconsumed entry refers to.
type loan struct {
	position uint64 // of the entry
	payload  []byte
	// holder is a buffer in the region: the payload's own, or else one of staging. While lender is set, it is
	// only kept ready, so that taking the payload back can never fail.
	holder *buffer.Buffer
	staged bool
	lender transport.Lender
}

// sender is a link's outgoing direction.
type sender struct {
	*ends
	queue queue
	// These are private copies of the counters, so that the peer's cache lines are read only when they must be.
	written, peerConsumed uint64

	loans     fifo.Queue[loan]
	loanBytes int
	borrowed  int    // loans that have a lender
	rest      []byte // of a piecemeal payload
}

func (s *sender) room() int { return queueBytes - int(min(queueBytes, s.written-s.peerConsumed)) }

func (s *sender) hasRoom() bool {
	return s.room() >= maxEntryBytes && len(s.rest) == 0 &&
		(s.loanBytes == 0 || s.loanBytes <= windowBytes-wire.MaxPayloadBytes && s.staging.inUse < crowdedBytes)
}

func (s *sender) ready() bool {
	if !s.hasRoom() {
		s.takeCredit()
	}
	return s.hasRoom()
}

// takeCredit ends the loans of what the peer has consumed.
func (s *sender) takeCredit() {
	s.peerConsumed = s.peer.consumed.Load()
	for s.loans.Len() > 0 && s.loans.At(0).position < s.peerConsumed {
		s.end(s.loans.Pop())
	}
}

func (s *sender) end(ended loan) {
	s.loanBytes -= len(ended.payload)
	s.release(&ended)
	if ended.staged {
		s.staging.give(ended.holder)
	} else {
		ended.holder.Release()
	}
}

func (s *sender) release(of *loan) {
	if lender := of.lender; lender != nil {
		of.lender = nil
		s.borrowed--
		lender.Release()
	}
}

func (s *sender) send(frame *wire.Frame, lender transport.Lender) {
	entry, extent := s.queue.at(s.written), wire.Measure(len(frame.Meta), len(frame.Payload), alignment)
	frame.Sequence, frame.Acknowledged = 0, 0
	frame.PutHeader(entry)
	copy(entry[wire.HeaderBytes:], frame.Meta)
	if len(frame.Payload) > maxInlineBytes {
		referenceIn(entry).Store(uint64(s.lend(frame.Payload, lender)))
		s.publish(extent.PayloadStart)
		return
	}
	copy(entry[extent.PayloadStart:], frame.Payload)
	s.publish(extent.End)
	if lender != nil {
		lender.Release()
	}
}

func (s *sender) publish(bytes int) {
	s.written += uint64(bytes)
	s.own.written.Store(s.written)
	s.news |= awaitsFrame
}

// lend chooses a way for the payload of the next entry.
func (s *sender) lend(payload []byte, lender transport.Lender) reference {
	pooled, _ := lender.(*buffer.Buffer)
	if pooled != nil {
		if where, shared := locate(pooled, payload); shared {
			s.begin(loan{payload: payload, holder: pooled})
			return where
		}
	}
	where, holder := refer(piecemeal, 0), s.staging.take(len(payload))
	if holder == nil {
		s.rest = bytes.Clone(payload)
	} else if fetched, ok := s.fetchable(payload); ok && lender != nil {
		s.borrowed++
		s.begin(loan{payload: payload, holder: holder, staged: true, lender: lender})
		return fetched
	} else {
		s.begin(loan{payload: payload, holder: holder, staged: true})
		where = stage(holder, payload)
	}
	if lender != nil {
		lender.Release()
	}
	return where
}

func (s *sender) begin(begun loan) {
	begun.position = s.written
	s.loans.Push(begun)
	s.loanBytes += len(begun.payload)
}

// fetchable names a payload that the peer can copy for itself. Ordinary memory is staged even where the peer could read
// it directly, since a server that reads for all its workers, through the kernel, is slower than they are together.
func (s *sender) fetchable(payload []byte) (reference, bool) {
	if len(payload) < minFetchedBytes {
		return 0, false
	}
	ref, shared := s.staging.region.Locate(payload)
	return refer(allocated, uint64(ref)), shared
}

func stage(holder *buffer.Buffer, payload []byte) reference {
	buffer.Copy(holder.Data, payload)
	where, _ := locate(holder, holder.Data)
	return where
}

// reclaim points each entry at a copy before its lender may change the original.
func (s *sender) reclaim() {
	s.takeCredit()
	for i := 0; s.borrowed > 0; i++ {
		if lent := s.loans.At(i); lent.lender != nil {
			referenceIn(s.queue.at(lent.position)).Store(uint64(stage(lent.holder, lent.payload)))
			arena.Fence()
			s.release(lent)
		}
	}
}

// advance does what the peer's progress allows.
func (s *sender) advance() {
	if s.loans.Len() == 0 && len(s.rest) == 0 {
		return
	}
	s.takeCredit()
	if count := copy(s.queue.at(s.written)[:s.room()], s.rest); count > 0 {
		s.rest = s.rest[count:]
		s.publish(padded(count))
	}
	if len(s.rest) == 0 {
		s.rest = nil
	}
}

func padded(bytes int) int { return (bytes + alignment - 1) &^ (alignment - 1) }

// waits reports whether something depends on the peer's progress, other than the next frame.
func (s *sender) waits() bool { return s.borrowed > 0 || len(s.rest) > 0 }

// idle is false if advance has something urgent to do.
func (s *sender) idle() bool {
	return !s.waits() || s.peer.consumed.Load() == s.peerConsumed && (len(s.rest) == 0 || s.room() == 0)
}

// close ends every loan. It returns, with a hold on each, the buffers that a live peer has yet to consume.
func (s *sender) close(peerGone bool) (unread []*buffer.Buffer) {
	if !peerGone {
		s.reclaim()
	}
	for s.loans.Len() > 0 {
		left := s.loans.Pop()
		if !peerGone {
			unread = append(unread, left.holder.Retain())
		}
		s.end(left)
	}
	return unread
}

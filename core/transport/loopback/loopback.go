// Package loopback links a node to itself, so that a worker reaches its embedded server
// by the same path as any other, without a copy.
package loopback

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// A short queue lets a more urgent frame overtake soon.
const (
	windowFrames = 64
	windowBytes  = 2 * wire.MaxPayloadBytes
)

type entry struct {
	held     wire.Held
	borrowed []byte
	lender   transport.Lender
}

// Link receives what it sends. The zero value is ready.
type Link struct {
	queue       fifo.Queue[entry]
	queuedBytes int
}

var _ transport.Link = (*Link)(nil)

// Ready implements transport.Link.
func (l *Link) Ready() bool { return l.queue.Len() < windowFrames && l.queuedBytes < windowBytes }

// Send implements transport.Link.
func (l *Link) Send(frame *wire.Frame, lender transport.Lender) {
	l.queuedBytes += len(frame.Payload)
	if lender == nil {
		l.queue.Push(entry{held: wire.Hold(frame)})
		return
	}
	l.queue.Push(entry{wire.Hold(&wire.Frame{Header: frame.Header, Meta: frame.Meta}), frame.Payload, lender})
}

func (e *entry) view(frame *wire.Frame) {
	*frame = e.held.Frame
	if e.borrowed != nil {
		frame.Payload = e.borrowed
	}
}

// Receive implements transport.Link.
func (l *Link) Receive(frame *wire.Frame) (bool, error) {
	if l.queue.Len() == 0 {
		return false, nil
	}
	l.queue.At(0).view(frame)
	return true, nil
}

// Consume implements transport.Link.
func (l *Link) Consume() {
	first := l.queue.Pop()
	l.queuedBytes -= len(first.held.Payload) + len(first.borrowed)
	first.held.Drop()
	if first.lender != nil {
		first.lender.Release()
	}
}

// Reclaim implements transport.Link.
func (l *Link) Reclaim() {
	for i := range l.queue.Len() {
		// Meta stays where it is, since the first frame may be on loan.
		if queued := l.queue.At(i); queued.lender != nil {
			lender := queued.lender
			queued.borrowed, queued.lender = slices.Clone(queued.borrowed), nil
			lender.Release()
		}
	}
}

// Close implements transport.Link.
func (l *Link) Close() {
	for l.queue.Len() > 0 {
		l.Consume()
	}
}

// Arm implements transport.Link.
func (l *Link) Arm(wantsRoom bool) bool { return l.queue.Len() == 0 && !wantsRoom }

// Flush implements transport.Link.
func (l *Link) Flush() error { return nil }

// Descriptor implements transport.Link.
func (l *Link) Descriptor() int { return -1 }

// Polled implements transport.Link.
func (l *Link) Polled() bool { return true }

// Notify implements transport.Link.
func (l *Link) Notify() {}

// Disarm implements transport.Link.
func (l *Link) Disarm() {}

// Name implements transport.Link.
func (l *Link) Name() string { return "loopback" }

// WindowBytes implements transport.Link.
func (l *Link) WindowBytes() int { return windowBytes }

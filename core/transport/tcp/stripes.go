package tcp

import (
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// Each direction of a bundle deals its large frames over the first few subflows. The sender changes that width with
// frames that are numbered like any other, so both ends change at the same place in the stream, across drops too.
// It first asks for the subflows, and uses them only once they are connected. If they never are, the link goes on without.

// Striper chooses the width of the links that share it.
type Striper interface {
	// Width is at most config.MaxConnections.
	Width() int
	// Report takes the bytes that a link has had acknowledged, and +1 or -1 if it has become busy or idle.
	Report(bytes, busyChange int, now func() time.Time)
}

// Width is the number of connections over which this end now deals its frames.
func (b *Bundle) Width() int { return b.sending.width }

// turn is where one direction's next frame goes.
type turn struct{ subflow, width int }

func (t *turn) pass(payloadBytes int) {
	if payloadBytes >= borrowBytes {
		t.subflow = (t.subflow + 1) % t.width
	}
}

// redialerOf may be called at any time. The other end can dial a subflow before its request for it has been read here.
func (b *Bundle) redialerOf(index int) *redialer {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	if b.redialers[index] == nil {
		b.redialers[index] = newRedialer(b.options, index, connection{socket: -1}, b.ring)
		// The end that asks knows only its own limit, and this one may have many more links.
		if b.closed || index >= b.options.Subflows && !transport.HasSpareDescriptors() {
			b.redialers[index].close()
		}
	}
	return b.redialers[index]
}

// grow adds subflows until there are count. They get their connections through Options.Redial.
func (b *Bundle) grow(count int) error {
	for len(b.subflows) < count {
		f, err := newSubflow(connection{socket: -1}, b.redialerOf(len(b.subflows)), b.options)
		if err != nil {
			return err
		}
		b.subflows = append(b.subflows, f)
		b.ring() // for a connection that is already waiting
		status.Go(b.options.Failed, f.redialer.run)
	}
	return nil
}

func (b *Bundle) announce(kind uint8, count int) {
	b.subflows[b.sending.subflow].send(&wire.Frame{Header: wire.Header{Kind: kind, Chunk: uint32(count)}}, nil)
}

// steer moves the sending width towards the one that the node has chosen.
func (b *Bundle) steer() {
	width := max(b.options.Subflows, b.options.Striper.Width())
	if width == b.sending.width {
		return
	}
	if width > len(b.subflows) {
		had := len(b.subflows)
		if _ = b.grow(width); len(b.subflows) > had { // without the memory, it stays as it is
			b.announce(kindOpen, len(b.subflows))
		}
		return
	}
	for _, f := range b.subflows[:width] {
		if !f.greeted || f.failure != nil {
			return
		}
	}
	b.announce(kindWidth, width)
	b.sending = turn{width: width}
	b.needed = max(b.needed, width)
}

// obey consumes a frame that the other end's announce made.
func (b *Bundle) obey(frame *wire.Frame) error {
	b.subflows[b.receiving.subflow].consume()
	switch count := int(frame.Chunk); {
	case frame.Kind == kindOpen && count <= config.MaxConnections:
		return b.grow(count)
	case frame.Kind == kindWidth && count >= 1 && count <= len(b.subflows):
		b.receiving = turn{width: count}
		b.needed = max(b.needed, count)
		return nil
	default:
		return wire.Malformed("a link of %d connections was sent a frame of kind %d about %d", len(b.subflows), frame.Kind, count)
	}
}

// meter tells the Striper what has been delivered since the last call, and whether more is on its way.
func (b *Bundle) meter() {
	inFlight, delivered, busy := 0, 0, 0
	for _, f := range b.subflows {
		inFlight += f.inFlight
		delivered += f.deliveredBytes
		f.deliveredBytes = 0
	}
	if inFlight >= acknowledgeBytes {
		busy = 1
	}
	if busy != b.busy || busy == 1 && delivered > 0 {
		b.options.Striper.Report(delivered*b.busy, busy-b.busy, time.Now)
		b.busy = busy
	}
}

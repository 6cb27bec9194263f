package transport_test

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// patience only ends a test that would otherwise hang.
var patience = 20 * time.Second

var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 2*wire.MaxPayloadBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// A shape says what to send. With its position in the stream, it fixes every byte of a frame.
type shape struct {
	metaBytes, payloadBytes int
	lent                    bool
}

func (s shape) frame(position int) wire.Frame {
	n := uint64(position)
	return wire.Frame{
		Header: wire.Header{
			Service: wire.ServiceLoop + wire.Service(n%4), Kind: uint8(n), Flags: ^uint16(n), Priority: -int32(n),
			Group: n << 40, Ticket: ^n, Key: uint32(3 * n), Chunk: uint32(5 * n), Turn: 7 * n, Step: uint32(11 * n), Partition: uint32(13 * n), Epoch: uint16(17 * n),
		},
		Meta:    noise()[position*31%wire.MaxPayloadBytes:][:s.metaBytes],
		Payload: noise()[position*97%wire.MaxPayloadBytes:][:s.payloadBytes],
	}
}

// A loan spoils its memory on release, so a link that reads it later delivers a wrong frame.
type loan struct {
	payload  []byte
	releases int
}

func (l *loan) Release() {
	l.releases++
	clear(l.payload)
}

// An end drives a link as a loop does, and checks each frame that arrives.
type end struct {
	link               transport.Link
	outgoing, expected []shape
	sent, received     int
	loans              []*loan
	closed             bool
	// patient leaves a frame that is not yet expected for later, instead of refusing it.
	patient bool
}

// eachTransport runs test on a new link of every kind. For a link to itself, a and b are the same end.
func eachTransport(t *testing.T, remoteOnly bool, test func(t *testing.T, a, b *end)) {
	eachOf(t, slices.Concat(transports, dropping), remoteOnly, test)
}

// eachSoundTransport is for a test in which only one end is driven, so nothing could be sent again.
func eachSoundTransport(t *testing.T, remoteOnly bool, test func(t *testing.T, a, b *end)) {
	eachOf(t, transports, remoteOnly, test)
}

func eachOf(t *testing.T, kinds []linkKind, remoteOnly bool, test func(t *testing.T, a, b *end)) {
	for _, kind := range kinds {
		if remoteOnly && !kind.remote {
			continue
		}
		t.Run(kind.name, func(t *testing.T) {
			first, second := kind.connect(t)
			a, b := &end{link: first}, &end{link: second}
			if !kind.remote {
				b = a
			}
			test(t, a, b)
			for _, e := range []*end{a, b} {
				e.close()
				e.requireReleased(t)
			}
		})
	}
}

func (e *end) close() {
	if !e.closed {
		e.closed = true
		e.link.Close()
	}
}

func (e *end) requireReleased(t *testing.T) {
	t.Helper()
	for i, loan := range e.loans {
		if loan.releases != 1 {
			t.Fatalf("loan %d of %d was released %d times", i, len(e.loans), loan.releases)
		}
	}
}

func (e *end) plan(to *end, shapes ...shape) {
	e.outgoing, to.expected = append(e.outgoing, shapes...), append(to.expected, shapes...)
}

func (e *end) hasWork() bool { return e.sent < len(e.outgoing) }

// done is true once everything has been written and read, and every loan is back.
func (e *end) done() bool {
	if e.hasWork() || e.received < len(e.expected) {
		return false
	}
	for _, loan := range e.loans {
		if loan.releases == 0 {
			return false
		}
	}
	return true
}

// send gives the link as many frames as it has credit for, without a Flush.
func (e *end) send() {
	for ; e.hasWork() && e.link.Ready(); e.sent++ {
		frame := e.outgoing[e.sent].frame(e.sent)
		frame.Meta, frame.Payload = bytes.Clone(frame.Meta), bytes.Clone(frame.Payload)
		if e.outgoing[e.sent].lent {
			e.loans = append(e.loans, &loan{payload: frame.Payload})
			e.link.Send(&frame, e.loans[len(e.loans)-1])
		} else {
			e.link.Send(&frame, nil)
			clear(frame.Payload)
		}
		clear(frame.Meta)
	}
}

func (e *end) receive() error {
	for {
		var frame wire.Frame
		if arrived, err := e.link.Receive(&frame); !arrived {
			return err
		}
		if e.received == len(e.expected) && e.patient {
			return nil
		}
		if err := e.check(&frame); err != nil {
			return fmt.Errorf("%w: frame %d %w", errWrongFrame, e.received, err)
		}
		e.link.Consume()
		e.received++
	}
}

var errWrongFrame = errors.New("wrong frame")

func (e *end) check(got *wire.Frame) error {
	if e.received == len(e.expected) {
		return errors.New("was never sent")
	}
	want := e.expected[e.received].frame(e.received)
	want.Sequence, want.Acknowledged = got.Sequence, got.Acknowledged
	switch {
	case got.Header != want.Header:
		return fmt.Errorf("has header %+v, want %+v", got.Header, want.Header)
	case !bytes.Equal(got.Meta, want.Meta) || !bytes.Equal(got.Payload, want.Payload):
		return fmt.Errorf("of %+v has other bytes", e.expected[e.received])
	case len(got.Payload) >= 8 && uintptr(unsafe.Pointer(&got.Payload[0]))%8 != 0:
		return fmt.Errorf("has its payload at %p", &got.Payload[0])
	}
	return nil
}

func (e *end) step() error {
	if err := e.receive(); err != nil {
		return err
	}
	e.send()
	return e.link.Flush()
}

// sleep returns at once if an end has something to do. Otherwise only a descriptor can wake it, so a lost
// wake-up is an error.
func sleep(timeout time.Duration, ends ...*end) error {
	descriptors := make([]unix.PollFd, len(ends))
	for i, e := range ends {
		defer e.link.Disarm()
		if !e.link.Arm(e.hasWork()) {
			timeout = 0
		}
		descriptors[i] = unix.PollFd{Fd: int32(e.link.Descriptor()), Events: unix.POLLIN}
	}
	ready, err := unix.Poll(descriptors, int(timeout.Milliseconds()))
	for i, e := range ends {
		if descriptors[i].Revents != 0 {
			e.link.Notify()
		}
	}
	if err == nil && ready == 0 && timeout > 0 {
		return fmt.Errorf("%w after sending %d frames and receiving %d", errNotWoken, ends[0].sent, ends[0].received)
	}
	return nil
}

var errNotWoken = errors.New("nothing woke the link")

// finish drives ends from one goroutine until all are done.
func finish(ends ...*end) error {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		for _, e := range ends {
			if err := e.step(); err != nil {
				return err
			}
		}
		if !slices.ContainsFunc(ends, func(e *end) bool { return !e.done() }) {
			return nil
		}
		if err := sleep(patience, ends...); err != nil {
			return err
		}
	}
	return errors.New("the links never finished")
}

// drain receives until the link fails, and returns why.
func (e *end) drain() error {
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		if err := e.step(); err != nil {
			return err
		}
		if err := sleep(patience, e); err != nil {
			return err
		}
	}
	return errNotWoken
}

func randomShapes(seed uint64, count int) []shape {
	random := rand.New(rand.NewPCG(seed, 0))
	shapes := make([]shape, count)
	for i := range shapes {
		shapes[i] = shape{
			metaBytes:    random.IntN(wire.MaxMetaBytes>>random.IntN(16) + 1),
			payloadBytes: random.IntN(wire.MaxPayloadBytes>>random.IntN(19) + 1),
			lent:         random.IntN(2) == 0,
		}
	}
	return shapes
}

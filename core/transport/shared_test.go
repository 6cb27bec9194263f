package transport_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/wire"
)

// sharing describes the two nodes of a link through shared memory.
type sharing struct {
	options arena.Options
	// moves sends each large lent payload from the arena: in turn from a caller's block and from the pool.
	moves bool
}

// neighbor is a node with one loop and one link.
type neighbor struct {
	*shm.Link
	sharing
	region  *arena.Region
	pool    buffer.Pool
	staging *shm.Staging
	moved   int
}

func (s sharing) newNeighbor(t *testing.T) *neighbor {
	region, err := arena.New(s.options)
	must(t, err)
	n := &neighbor{sharing: s, region: region}
	n.staging = shm.NewStaging(region, &n.pool)
	n.staging.ShareBuffers()
	return n
}

func linkNeighbors(t *testing.T, near, far *neighbor) (a, b *shm.Link) {
	dialed, accepted := sockets(t, "unix")
	segment, err := shm.Reserve()
	must(t, err)
	together(t, func() (err error) {
		b, err = shm.Accept(accepted, far.region)
		return err
	}, func() (err error) {
		a, err = shm.Offer(dialed, segment, near.region)
		return err
	})
	a.StageIn(near.staging)
	b.StageIn(far.staging)
	return a, b
}

func (s sharing) connect(t *testing.T) (a, b transport.Link) {
	near, far := s.newNeighbor(t), s.newNeighbor(t)
	near.Link, far.Link = linkNeighbors(t, near, far)
	return near, far
}

type releaser func()

func (r releaser) Release() { r() }

func (n *neighbor) Send(frame *wire.Frame, lender transport.Lender) {
	if !n.moves || lender == nil || len(frame.Payload) < 4<<10 || len(frame.Payload) > buffer.MaxBytes {
		n.Link.Send(frame, lender)
		return
	}
	n.moved++
	if n.moved%2 == 0 {
		pooled, _ := n.pool.Copy(frame.Payload)
		lender.Release()
		frame.Payload = pooled.Data
		n.Link.Send(frame, pooled)
		return
	}
	block, _ := n.region.Alloc(len(frame.Payload))
	copy(block.Data, frame.Payload)
	frame.Payload = block.Data
	n.Link.Send(frame, releaser(func() {
		block.Free()
		lender.Release()
	}))
}

func (n *neighbor) Close() {
	if n.Link != nil {
		n.Link.Close()
	}
	n.pool.Close()
	n.staging.Close()
	n.region.Close()
}

func (s sharing) ends(t *testing.T) (a, b *end) {
	near, far := s.connect(t)
	a, b = &end{link: near}, &end{link: far}
	t.Cleanup(a.close)
	t.Cleanup(b.close)
	return a, b
}

// A payload that is changed behind the link's back shows whether it was copied when it was sent.
func TestSharedMemoryCopiesOnlyWhatThePeerCannotReach(t *testing.T) {
	for name, test := range map[string]struct {
		options      arena.Options
		memory       string
		readsOurCopy bool
	}{
		"the pool's":                       {arena.Options{}, "pool", true},
		"a caller's block":                 {arena.Options{}, "block", true},
		"ordinary memory":                  {arena.Options{}, "heap", false},
		"the pool's, if the arena is full": {arena.Options{MaxBytes: 1}, "pool", false},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := sharing{options: test.options}.ends(t)
			sender := a.link.(*neighbor)
			payload, lender := make([]byte, wire.MaxPayloadBytes), transport.Lender(releaser(func() {}))
			switch test.memory {
			case "pool":
				pooled, err := sender.pool.Copy(payload)
				must(t, err)
				payload, lender = pooled.Data, pooled
			case "block":
				block, err := sender.region.Alloc(len(payload))
				must(t, err)
				payload, lender = block.Data, releaser(block.Free)
			}
			sender.Send(&wire.Frame{Payload: payload}, lender)
			payload[0] = 1
			var frame wire.Frame
			awaitFrame(t, a, b, &frame)
			if got := frame.Payload[0] == 1; got != test.readsOurCopy {
				t.Errorf("the peer read the sender's own copy: %v", got)
			}
			b.link.Consume()
		})
	}
}

func TestWhatWasSentOutlastsItsSender(t *testing.T) {
	for name, s := range map[string]sharing{"staged": {}, "in place": {moves: true}} {
		t.Run(name, func(t *testing.T) {
			a, b := s.ends(t)
			a.plan(b, repeat(chunk, 4)...)
			a.send()
			var frame wire.Frame
			awaitFrame(t, a, b, &frame)

			// The link closes in the middle of a handler, and its loop goes on to use all the memory that it may.
			sender := a.link.(*neighbor)
			sender.Link.Close()
			sender.Link = nil
			for range 16 {
				for _, pool := range []*buffer.Pool{&sender.pool, &sender.staging.Pool} {
					_, err := pool.Copy(bytes.Repeat([]byte{7}, buffer.MaxBytes))
					must(t, err)
				}
			}
			a.close()
			a.requireReleased(t)

			must(t, b.check(&frame))
			b.link.Consume()
			b.received++
			if err := b.drain(); !errors.Is(err, transport.ErrClosed) || b.received != a.sent {
				t.Errorf("%d of %d frames came before: %v", b.received, a.sent, err)
			}
		})
	}
}

func TestALinkThatClosedUnderALivePeerGivesItsMemoryBackOnceThePeerHasClosed(t *testing.T) {
	for name, s := range map[string]sharing{"staged": {}, "in place": {moves: true}} {
		t.Run(name, func(t *testing.T) {
			a, b := s.ends(t)
			a.plan(b, repeat(chunk, 4)...)
			a.send()
			sender := a.link.(*neighbor)
			sender.Link.Close()
			sender.Link = nil
			trim := func() {
				for range 2 {
					sender.staging.Trim()
					sender.pool.Trim()
				}
			}
			trim()
			if err := b.drain(); !errors.Is(err, transport.ErrClosed) || b.received != a.sent {
				t.Errorf("%d of %d frames came before: %v", b.received, a.sent, err)
			}
			b.close()
			trim()
			if held := sender.region.Bytes(); held != 0 {
				t.Errorf("the sender still holds %d bytes", held)
			}
		})
	}
}

func TestStagingDoesNotGrowWithThePeersAndFrozenOnesHoldNobodyUp(t *testing.T) {
	s := sharing{}
	sender, receiver := s.newNeighbor(t), s.newNeighbor(t)
	defer sender.Close()
	defer receiver.Close()
	var a, b *end
	for range 80 {
		near, far := linkNeighbors(t, sender, receiver)
		a, b = &end{link: near}, &end{link: far}
		defer a.close()
		defer b.close()
		a.plan(b, repeat(chunk, 10)...)
		a.send()
	}
	if held := sender.region.Bytes(); held > 16<<20 {
		t.Errorf("%d bytes are staged for 80 peers", held)
	}
	must(t, finish(a, b))
}

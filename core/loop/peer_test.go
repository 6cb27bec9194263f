package loop

import (
	"bytes"
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/inproc"
	"github.com/gradwire/gradwire/core/transport/loopback"
	"github.com/gradwire/gradwire/core/wire"
)

// linkedLoops makes the loops of one node, with a link between each two.
func linkedLoops(t *testing.T, count int, handler Handler) (loops []*Loop) {
	for index := range count {
		l := New(index, Hooks{Connect: func(*Peer) {}, Broken: func(*Peer, error) {}, Failed: func(err error) { t.Error(err) }})
		t.Cleanup(l.Close)
		l.Do(func() {
			l.Handle(wire.ServiceCollective, handler)
			l.PeerAt(0, index).Attach(new(loopback.Link))
		})
		for _, earlier := range loops {
			near, far, err := inproc.Pair()
			if err != nil {
				t.Fatal(err)
			}
			l.Do(func() { l.PeerAt(0, earlier.Index).Attach(near) })
			earlier.Do(func() { earlier.PeerAt(0, index).Attach(far) })
		}
		loops = append(loops, l)
	}
	return loops
}

// lendingSource lends a new payload with each frame, and spoils it on release. Nothing guards it but its loop's lock,
// so the race detector finds a release on another loop, or one while the payload is being read.
type lendingSource struct {
	Stream
	sent, frames, released int
	allReleased            func()
}

type loan struct {
	source  *lendingSource
	payload []byte
}

func numbered(number uint32) []byte { return bytes.Repeat([]byte{byte(number) | 1}, 20<<10) }

func (s *lendingSource) Next(frame *wire.Frame) (transport.Lender, bool) {
	if s.sent == s.frames {
		return nil, false
	}
	*frame = tagged(s.sent)
	frame.Payload = numbered(frame.Key)
	s.sent++
	return &loan{s, frame.Payload}, true
}

func (l *loan) Release() {
	clear(l.payload)
	l.source.released++
	if l.source.released == l.source.frames {
		l.source.allReleased()
	}
}

func TestLoopsLendEachOtherPayloadsWhileReclaimingThem(t *testing.T) {
	const frames = 40
	for _, count := range []int{1, 2, 8} {
		t.Run(fmt.Sprint(count, " loops"), func(t *testing.T) {
			var pending sync.WaitGroup
			var received [8][8]uint32
			loops := linkedLoops(t, count, func(from *Peer, frame *wire.Frame) error {
				next := &received[from.owner.Index][from.Loop]
				if frame.Key != *next || !bytes.Equal(frame.Payload, numbered(*next)) {
					t.Errorf("frame %d from loop %d to loop %d is wrong", *next, from.Loop, from.owner.Index)
				}
				*next++
				pending.Done()
				return nil
			})
			pending.Add(count * count * (frames + 1))
			for _, l := range loops {
				l.Do(func() {
					for index := range count {
						source := &lendingSource{frames: frames, allReleased: pending.Done}
						source.Open(l.PeerAt(0, index), source, 0)
						source.Wake()
					}
				})
				l.Do(func() { l.Defer(l.Reclaim) })
			}
			pending.Wait()
		})
	}
}

func TestABannedNodeIsBrokenOnEveryLoopUntilItIsRenewed(t *testing.T) {
	l, cause := start(t, nil), errors.New("dead")
	l.Do(func() {
		contacted := l.PeerAt(1, 3)
		l.Ban(1, cause)
		if !errors.Is(contacted.failure, cause) || !errors.Is(l.PeerAt(1, 5).failure, cause) || l.PeerAt(2, 3).failure != nil {
			t.Error("the ban covers the wrong peers")
		}
		l.Renew(1)
		if contacted.failure == nil || l.PeerAt(1, 3).failure != nil || l.PeerAt(1, 6).failure != nil {
			t.Error("the renewal covers the wrong peers")
		}
	})
}

func TestPostedFramesHaveABoundThatOnlyAStalledPeerReaches(t *testing.T) {
	l := start(t, func(*Peer, *wire.Frame) error { return nil })
	broken := map[int]error{}
	l.Do(func() {
		l.MaxPostedBytes = 1 << 20
		l.hooks.Broken = func(peer *Peer, cause error) { broken[peer.ID] = cause }
	})
	frame := tagged(0)
	frame.Payload = make([]byte, 100<<10)
	reading, stalled := 0, 1
	for range 10 {
		var passed Event
		l.Do(func() {
			for range 9 {
				l.Peer(reading).Post(&frame)
				l.Peer(stalled).Post(&frame)
			}
			Fence([]*Peer{l.Peer(reading)}, func() { l.Trigger(&passed) })
		})
		l.Wait(&passed, patience)
	}
	l.Do(func() {
		if held := l.Peer(stalled).backlog.Bytes; broken[reading] != nil || !errors.Is(broken[stalled], ErrStalled) || held != 0 {
			t.Errorf("the broken peers are %v, and the stalled one holds %d bytes", broken, held)
		}
	})
}

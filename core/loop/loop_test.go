package loop

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/loopback"
	"github.com/gradwire/gradwire/core/wire"
)

const patience = 20 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// start links peer 0 to the loop itself, and leaves every other peer unlinked.
func start(t *testing.T, handler Handler) *Loop {
	l := New(0, Hooks{Connect: func(*Peer) {}, Broken: func(*Peer, error) {}, Failed: func(err error) { t.Error(err) }})
	t.Cleanup(l.Close)
	l.Do(func() {
		l.Handle(wire.ServiceCollective, handler)
		l.Peer(0).Attach(new(loopback.Link))
	})
	return l
}

func tagged(tag int) wire.Frame {
	return wire.Frame{Header: wire.Header{Service: wire.ServiceCollective, Key: uint32(tag)}}
}

type source struct {
	Stream
	tag, frames int
}

func (s *source) Next(frame *wire.Frame) (transport.Lender, bool) {
	if s.frames == 0 {
		return nil, false
	}
	*frame = tagged(s.tag)
	s.frames--
	return nil, true
}

func TestPostedFramesGoFirstAndThenStreamsByPriorityAndAge(t *testing.T) {
	want := []uint32{9, 2, 2, 1, 1, 3, 3, 4, 4, 0, 0}
	var got []uint32
	var arrived Event
	l := start(t, func(from *Peer, frame *wire.Frame) error {
		if got = append(got, frame.Key); len(got) == len(want) {
			from.owner.Trigger(&arrived)
		}
		return nil
	})
	l.Do(func() {
		var sources [5]source
		for tag, priority := range []int32{8, 0, 5, 0, -1} {
			sources[tag].tag, sources[tag].frames = tag, 2
			sources[tag].Open(l.Peer(0), &sources[tag], priority)
			sources[tag].Wake()
		}
		sources[0].Requeue(-1)
		frame := tagged(9)
		l.Peer(0).Post(&frame)
	})
	if !l.Wait(&arrived, patience) || !slices.Equal(got, want) {
		t.Errorf("the order was %v, not %v", got, want)
	}
}

// Threads take turns to drive, sleep, time out and leave the work to the background goroutine.
func TestNoWakeUpIsLostAmongManyThreads(t *testing.T) {
	for _, spin := range []bool{false, true} {
		t.Run(fmt.Sprint("spin=", spin), func(t *testing.T) {
			l := start(t, nil)
			l.Do(func() { l.Spin = spin })
			var threads sync.WaitGroup
			for thread := range 6 {
				threads.Go(func() {
					for i := range 60 {
						if !roundTrip(l, (thread+i)%4, time.Duration(i%5)*300*time.Microsecond) {
							t.Errorf("wait %d of thread %d was never woken", i, thread)
							return
						}
					}
				})
			}
			threads.Wait()
		})
	}
}

func roundTrip(l *Loop, style int, delay time.Duration) bool {
	var event Event
	passed := make(chan struct{})
	send := func() {
		l.Do(func() {
			Fence([]*Peer{l.Peer(0)}, func() {
				l.Trigger(&event)
				close(passed)
			})
		})
	}
	switch style {
	case 0:
		send()
	case 1:
		time.AfterFunc(delay, send)
	case 2:
		l.Wait(&event, delay)
		send()
	default:
		send()
		select {
		case <-passed:
		case <-time.After(patience):
			return false
		}
	}
	begun := time.Now()
	return l.Wait(&event, patience) && time.Since(begun) < patience
}

func TestAFencePassesWhenItsPeerBreaks(t *testing.T) {
	l := start(t, nil)
	var passed Event
	l.Do(func() { Fence([]*Peer{l.Peer(0), l.Peer(1)}, func() { l.Trigger(&passed) }) })
	if l.Wait(&passed, 10*time.Millisecond) {
		t.Fatal("it passed a peer that has no link")
	}
	l.Do(func() { l.Peer(1).Break(errors.New("refused")) })
	if !l.Wait(&passed, patience) {
		t.Fatal("it never passed")
	}
}

func TestAHandlersErrorBreaksTheLink(t *testing.T) {
	refusal := errors.New("malformed")
	l := start(t, func(*Peer, *wire.Frame) error { return refusal })
	var broken Event
	var cause error
	l.Do(func() {
		l.hooks.Broken = func(_ *Peer, err error) {
			cause = err
			l.Trigger(&broken)
		}
		frame := tagged(0)
		l.Peer(0).Post(&frame)
	})
	if !l.Wait(&broken, patience) || !errors.Is(cause, refusal) {
		t.Errorf("the cause is %v", cause)
	}
}

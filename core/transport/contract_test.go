package transport_test

import (
	"errors"
	"math/bits"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	everyLink   = false
	remoteLinks = true
	// quiet is how long a link must stay silent to count as idle. A slow machine only makes that likelier.
	quiet = 30 * time.Millisecond
)

var chunk = shape{metaBytes: 5, payloadBytes: wire.MaxPayloadBytes, lent: true}

func repeat(s shape, count int) []shape { return slices.Repeat([]shape{s}, count) }

func TestFramesOfEverySizeArriveWholeAndAligned(t *testing.T) {
	eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
		for size := range 200 {
			a.plan(b, shape{size, 0, false}, shape{0, size, true}, shape{199 - size, size, false})
		}
		for size := 256; size <= wire.MaxPayloadBytes; size *= 2 {
			for _, near := range []int{size - wire.HeaderBytes, size - 1, size, min(size+1, wire.MaxPayloadBytes)} {
				a.plan(b, shape{0, near, true}, shape{1, near, false}, shape{min(near, wire.MaxMetaBytes), near, true})
			}
		}
		must(t, finish(a, b))
	})
}

func TestOrderHoldsInBothDirectionsAtOnce(t *testing.T) {
	eachTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
		a.plan(b, randomShapes(1, 1500)...)
		b.plan(a, randomShapes(2, 1500)...)
		concurrently(t, a, b, func(e *end) error { return finish(e) })
	})
}

// concurrently drives each end from a goroutine of its own. The first to be done goes on serving, as a loop would.
func concurrently(t *testing.T, a, b *end, drive func(*end) error) {
	var done atomic.Int32
	run := func(e *end) error {
		err := drive(e)
		for done.Add(1); err == nil && done.Load() < 2; _ = sleep(time.Millisecond, e) {
			err = e.step()
		}
		return err
	}
	together(t, func() error { return run(a) }, func() error { return run(b) })
}

func together(t *testing.T, first, second func() error) {
	outcome := make(chan error)
	go func() { outcome <- first() }()
	must(t, errors.Join(second(), <-outcome))
}

// With no spinning, each turn races one end's Arm against the other's Flush.
func TestNoWakeUpIsLostInPingPong(t *testing.T) {
	eachTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
		a.patient, b.patient = true, true
		ball := shape{payloadBytes: 8}
		play := func(e *end) (err error) {
			for turn := 0; turn < 2000 && err == nil; turn++ {
				e.outgoing, e.expected = append(e.outgoing, ball), append(e.expected, ball)
				err = finish(e)
			}
			return err
		}
		concurrently(t, a, b, play)
	})
}

// fill sends to a peer that does not read, until no more credit comes.
func fill(t *testing.T, e *end) {
	for {
		e.send()
		must(t, e.link.Flush())
		if !e.hasWork() {
			t.Fatalf("all %d frames were taken although nothing read them", e.sent)
		}
		if e.link.Descriptor() < 0 || sleep(quiet, e) != nil {
			return
		}
		must(t, e.receive())
	}
}

func TestAStalledReaderBoundsTheSender(t *testing.T) {
	const moreThanAnyWindow = 6 << 20
	for name, s := range map[string]shape{"chunks": chunk, "small frames": {payloadBytes: 200}} {
		t.Run(name, func(t *testing.T) {
			eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
				a.plan(b, repeat(s, moreThanAnyWindow/(wire.HeaderBytes+s.payloadBytes))...)
				fill(t, a)
				if a.link.Ready() {
					t.Error("the link is ready with its window full")
				}
				must(t, finish(a, b))
			})
		})
	}
}

func TestASleepingSenderIsWokenByCredit(t *testing.T) {
	eachTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
		a.plan(b, repeat(chunk, 40)...)
		a.plan(b, repeat(shape{}, 80000)...)
		concurrently(t, a, b, func(e *end) error { return finish(e) })
	})
}

func TestArmRefusesWhileThereIsSomethingToDo(t *testing.T) {
	eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
		must(t, finish(a, b))
		if a.link.Arm(true) {
			t.Error("a sender may sleep although it has room")
		}
		a.link.Disarm()
		a.plan(b, shape{}, shape{})
		a.send()
		must(t, a.link.Flush())
		awaitFrame(t, a, b, new(wire.Frame))
		b.link.Consume()
		if b.link.Arm(false) {
			t.Error("a receiver may sleep although a frame waits")
		}
	})
}

// awaitFrame serves the sender too, which may have to send the frame again.
func awaitFrame(t *testing.T, sender, e *end, frame *wire.Frame) {
	for {
		arrived, err := e.link.Receive(frame)
		if must(t, err); arrived {
			return
		}
		if sender != e {
			must(t, errors.Join(sender.step(), e.link.Flush()))
		}
		must(t, sleep(patience, sender, e))
	}
}

func TestAnIdleLinkFallsSilent(t *testing.T) {
	eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
		a.plan(b, chunk, shape{})
		b.plan(a, chunk, shape{})
		must(t, finish(a, b))
		for range 10 {
			if sleep(quiet, a, b) != nil {
				return
			}
			must(t, errors.Join(a.step(), b.step()))
		}
		t.Error("the ends keep waking each other")
	})
}

func TestReclaimReturnsEveryLoanAndLosesNoFrame(t *testing.T) {
	eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
		a.plan(b, repeat(shape{3, 50001, true}, 200)...)
		a.send()
		a.link.Reclaim() // nothing is written yet
		a.requireReleased(t)
		must(t, errors.Join(a.link.Flush(), b.receive(), b.link.Flush()))
		fill(t, a)
		a.link.Reclaim() // some are written, and one may be half written
		a.link.Reclaim()
		a.requireReleased(t)
		must(t, finish(a, b))
	})
}

// The sender spoils each payload as it gets it back, while the receiver is reading on another thread.
func TestReclaimNeverSpoilsAFrameThatIsBeingRead(t *testing.T) {
	eachSoundTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
		a.plan(b, repeat(chunk, 200)...)
		concurrently(t, a, b, func(e *end) error {
			for turn := 0; e == a && a.hasWork(); turn++ {
				if err := a.step(); err != nil {
					return err
				}
				for began := time.Now(); time.Since(began) < time.Duration(turn%16)*10*time.Microsecond; {
				}
				a.link.Reclaim()
				if err := a.link.Flush(); err != nil {
					return err
				}
				_ = sleep(time.Millisecond, a)
			}
			return finish(e)
		})
	})
}

func TestALentFrameOutlastsOtherCalls(t *testing.T) {
	eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
		a.plan(b, shape{100, 1000, false})
		a.send()
		must(t, a.link.Flush())
		var frame wire.Frame
		awaitFrame(t, a, b, &frame)
		a.plan(b, randomShapes(3, 50)...)
		b.plan(a, randomShapes(4, 50)...)
		for _, e := range []*end{a, b} {
			e.send()
			must(t, e.link.Flush())
			e.link.Reclaim()
			e.link.Notify()
		}
		must(t, b.check(&frame))
		b.link.Consume()
		b.received++
		must(t, finish(a, b))
	})
}

func TestReclaimKeepsTheMetaOfALentFrame(t *testing.T) {
	eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
		a.plan(b, repeat(shape{100, 8, true}, 20)...)
		a.send()
		must(t, a.link.Flush())
		var frame wire.Frame
		awaitFrame(t, a, b, &frame)
		b.link.Reclaim()
		if want := b.expected[0].frame(0); !slices.Equal(frame.Meta, want.Meta) {
			t.Error("Meta changed")
		}
		b.link.Consume()
	})
}

func TestCloseReleasesWhatWasNeverRead(t *testing.T) {
	eachTransport(t, everyLink, func(t *testing.T, a, b *end) {
		a.plan(b, repeat(chunk, 40)...)
		fill(t, a)
		a.close()
		a.requireReleased(t)
	})
}

func requireLinkFailure(t *testing.T, err error) {
	t.Helper()
	if errors.Is(err, errNotWoken) || errors.Is(err, errWrongFrame) {
		t.Fatal(err)
	}
}

func TestThePeerDrainsThenFailsAfterClose(t *testing.T) {
	for name, replies := range map[string]int{"quiet peer": 0, "peer that is still sending": 40} {
		t.Run(name, func(t *testing.T) {
			eachSoundTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
				if b.plan(a, repeat(chunk, replies)...); replies > 0 {
					fill(t, b)
				}
				a.plan(b, repeat(shape{10, 500, true}, 20)...)
				a.send()
				must(t, a.link.Flush())
				a.close()
				err := b.drain()
				requireLinkFailure(t, err)
				if b.received != 20 || replies == 0 && !errors.Is(err, transport.ErrClosed) {
					t.Errorf("%d of 20 frames came before: %v", b.received, err)
				}
			})
		})
	}
}

func TestCloseInMidStreamDeliversNoPartOfAFrame(t *testing.T) {
	eachTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
		a.plan(b, repeat(chunk, 40)...)
		fill(t, a)
		a.close()
		requireLinkFailure(t, b.drain())
	})
}

// A peer that ignores the limits is the one way to malform a frame that every transport shares.
func TestLengthsOverTheLimitsFailTheLink(t *testing.T) {
	for name, s := range map[string]shape{"meta": {metaBytes: wire.MaxMetaBytes + 1}, "payload": {payloadBytes: wire.MaxPayloadBytes + 1}} {
		t.Run(name, func(t *testing.T) {
			eachSoundTransport(t, remoteLinks, func(t *testing.T, a, b *end) {
				a.plan(b, shape{}, s)
				a.send()
				must(t, a.link.Flush())
				if err := b.drain(); b.received != 1 || !strings.Contains(err.Error(), "protocol violation") {
					t.Errorf("after %d frames: %v", b.received, err)
				}
			})
		})
	}
}

type resources struct{ descriptors, guarded, sharedMappings int }

func countResources(t *testing.T) (count resources) {
	descriptors, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	for i := range forkguard.Table {
		count.guarded += bits.OnesCount32(forkguard.Table[i].Load())
	}
	count.descriptors, count.sharedMappings = len(descriptors), strings.Count(string(maps), "memfd:gradwire")
	return count
}

func TestDescriptorsAreGuardedAndNothingLeaks(t *testing.T) {
	eachSoundTransport(t, everyLink, func(*testing.T, *end, *end) {}) // Go's poller opens its own on first use
	before := countResources(t)
	eachSoundTransport(t, everyLink, func(t *testing.T, a, b *end) {
		a.plan(b, chunk)
		must(t, finish(a, b))
		if open := countResources(t); open.descriptors-before.descriptors != open.guarded-before.guarded {
			t.Errorf("a forked child would keep a descriptor: %+v, from %+v", open, before)
		}
	})
	if after := countResources(t); after != before {
		t.Errorf("%+v are left, from %+v", after, before)
	}
}

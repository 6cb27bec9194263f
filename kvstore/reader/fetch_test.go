package reader

import (
	"context"
	"fmt"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay"
	"github.com/gradwire/gradwire/kvstore/versions"
)

func TestAFetchGetsOnlyWhatDiffers(t *testing.T) {
	const size = 16 * block
	p := newPublisher(t)
	want := model(1, 5*block+6, 0, 2, 3000, 11*block-3008)
	r, own, number := p.connect(), blank(want), int64(0)
	costs := func(what string, steps, least, most int) {
		t.Helper()
		for range steps {
			number++
			want = stepped(want, uint64(number))
			p.publish(want...)
		}
		if sent := p.sends(func() { fetches(t, r, own, number, want) }); sent < least || sent > most {
			t.Errorf("%s cost %d bytes of %d", what, sent, size)
		}
	}
	costs("fresh arrays", 1, size/2, size*101/100)
	costs("no change", 0, 0, size/200)
	costs("1% of the elements", 1, size/200, size*5/100)
	costs("being three versions behind", 3, size/50, size*10/100)
	own[3].Data[7]++
	own[4].Data[8*block]++
	costs("two changes of the reader's own", 1, block, 2*block+size*5/100)
}

func TestVersionsOfAnySizeAreFetchedAndDescribed(t *testing.T) {
	p := newPublisher(t)
	r := p.connect()
	var many []versions.Array // whose manifest takes several blocks
	for i := range 3000 {
		many = append(many, arrayOf(fmt.Sprintf("%0100d", i), noise(byte(i), i%5)))
	}
	for i, want := range [][]versions.Array{nil, model(1, 0), model(2, 1), many, model(3, block), model(4, block, block+1)} {
		p.publish(want...)
		expected := Description{Version: int64(i + 1), Arrays: []Described{}}
		for _, array := range want {
			expected.Arrays = append(expected.Arrays, Described{array.Name, "uint8", array.Shape})
		}
		if found, err := r.Describe(context.Background(), int64(i), 0); err != nil || !reflect.DeepEqual(found, expected) {
			t.Fatalf("version %d is described as %.200s, with %v", i+1, fmt.Sprint(found), err)
		}
		fetches(t, r, blank(want), int64(i+1), want)
	}
}

func TestEveryMismatchIsNamedBeforeAnyWrite(t *testing.T) {
	p := newPublisher(t)
	published := model(1, 8, 8, 8, 8, 8, 8, block)
	p.publish(published...)
	own := blank(published)
	own[0].Type = "int8"
	own[1].Shape = []int64{2, 4}
	own[2].Data = own[2].Data[:4]
	own[4].Data = own[3].Data
	own = slices.Delete(own, 5, 6)
	for i := range 100 {
		own = append(own, arrayOf(fmt.Sprint("extra", i), make([]byte, 1)))
	}
	r := p.connect()
	number, err := r.Fetch(context.Background(), own, 0, ample)
	failsWith(t, err, status.Mismatch, `"a" is int8 [8] here and uint8 [8] there`, `"b" is uint8 [2 4] here`, `"c" has 4 bytes here and 8 there`,
		`tied here but different in the version: "d" and "e"`, `missing here: "f"`, `not in the version: "extra0"`, "and 95 more")
	if number != 0 || !alike(own, blank(own)) || strings.Contains(err.Error(), "mix") {
		t.Errorf("the fetch gave %d and %v, or wrote", number, err)
	}

	own = blank(published)
	own[1].Data = own[6].Data[block-8:]
	_, err = r.Fetch(context.Background(), own, 0, ample)
	failsWith(t, err, status.Argument, `"g" and "b" share a part`)
	fetches(t, r, blank(published), 1, published)
}

func TestArraysMayBeTiedOnEitherSide(t *testing.T) {
	// Each digit is the memory of one of three equal arrays.
	ties := []string{"000", "001", "010", "011", "012"}
	tie := func(arrays []versions.Array, how string) []versions.Array {
		tied := slices.Clone(arrays)
		for i, memory := range how {
			tied[2*i].Data = arrays[2*(memory-'0')].Data
		}
		return tied
	}
	p := newPublisher(t)
	r, number := p.connect(), int64(0)
	for _, size := range []int{1000, 2*block + 1000} {
		for _, there := range ties {
			want := model(byte(number), size, 5000, size, block-5000-2*1000, size, 400)
			var owns [][]versions.Array
			for _, here := range ties {
				owns = append(owns, tie(blank(want), here))
			}
			for step := range 2 {
				want = cloned(tie(stepped(want, 0), "000"))
				p.publish(tie(want, there)...)
				number++
				for i, own := range owns {
					if sent := p.sends(func() { fetches(t, r, own, number, want) }); t.Failed() || step == 1 && sent > block/2 {
						t.Fatalf("with %s there and %s here, step %d cost %d bytes", there, ties[i], step, sent)
					}
				}
			}
		}
	}
}

func TestAFetchThatStopsMidwaySaysSoAndTheNextRepairs(t *testing.T) {
	for name, code := range map[string]status.Code{"cancelled": status.Cancelled, "closed": status.Cancelled, "refused": status.PeerLost} {
		t.Run(name, func(t *testing.T) {
			p := newPublisher(t)
			want := model(1, windowBytes+4*block)
			p.publish(want...)
			r, own := p.connect(), blank(want)
			ctx, cancel := context.WithCancel(context.Background())
			defer cancel()
			p.onTake(func(_ *gateway.Session, request *reads.Take) error {
				// The window has room for this block only once earlier ones have been written.
				if request.Pieces[0].Block < windowBytes/block+2 {
					return nil
				}
				switch name {
				case "cancelled":
					cancel()
				case "closed":
					r.Close()
				}
				return status.Errorf(status.PeerLost, "the store failed")
			})
			number, err := r.Fetch(ctx, own, 0, ample)
			failsWith(t, err, code, "a mix of versions, and the next fetch repairs")
			if number != Mixed {
				t.Errorf("it gave version %d", number)
			}
			p.onTake(nil)
			if name == "closed" {
				r = p.connect()
			}
			if sent := p.sends(func() { fetches(t, r, own, 1, want) }); sent > windowBytes+2*block {
				t.Errorf("the repair cost %d bytes, as if nothing had been right", sent)
			}
		})
	}
}

// A caller that catches a timeout or a mismatch goes on with the arrays that it has.
func TestATimeoutOrAMismatchMeansThatNothingWasWritten(t *testing.T) {
	for cause, words := range map[string]string{"another manifest": "do not match version 2", "a stall": "took over"} {
		t.Run(cause, func(t *testing.T) {
			p := newPublisher(t)
			want := model(1, windowBytes+4*block)
			p.publish(want...)
			r, own := p.connect(), blank(want)
			if cause == "a stall" {
				r.Settings.Timeout = 50 * time.Millisecond
			}
			var once sync.Once
			p.onTake(func(_ *gateway.Session, request *reads.Take) error {
				if request.Pieces[0].Block < windowBytes/block+2 {
					return nil
				}
				if cause == "another manifest" {
					once.Do(func() { p.publish(model(2, 8)...) })
				}
				return &gateway.NotHere{Reason: "it has moved"}
			})
			_, err := r.Fetch(context.Background(), own, 0, ample)
			if !alike(own, blank(own)) { // A loaded machine may time out before the first block.
				failsWith(t, err, status.PeerLost, words, "a mix of versions")
			}
		})
	}
}

func await(t *testing.T, what string, holds func() bool) {
	for began := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(began) > ample {
			t.Errorf("it never happened that %s", what)
			return
		}
	}
}

func TestAFetchStartsAgainOnTheNewestVersion(t *testing.T) {
	p := newPublisher(t)
	all := [][]versions.Array{model(1, 12*block), model(2, 12*block), model(3, 12*block)}
	p.publish(all[0]...)
	var published atomic.Uint64
	p.onTake(func(session *gateway.Session, request *reads.Take) error {
		if request.Pieces[0].Block < 5 || request.Version == 3 || !published.CompareAndSwap(request.Version-1, request.Version) {
			return nil
		}
		p.publish(all[request.Version]...)
		if request.Version == 1 {
			p.locked(func() { p.oldest = 2 })
			return nil
		}
		return session.Socket().Close() // as if the server had died
	})
	fetches(t, p.connect(), blank(all[0]), 3, all[2])
}

func TestASlowFetchRenewsItsPinsAndKeepsToItsVersion(t *testing.T) {
	p := newPublisher(t)
	want := model(1, 2*block)
	p.publish(want...)
	var once sync.Once
	p.onTake(func(*gateway.Session, *reads.Take) error {
		once.Do(func() {
			p.locked(func() { p.plans = 0 })
			await(t, "the pins are renewed", func() (renewed bool) {
				p.locked(func() { renewed = p.plans > 0 })
				return renewed
			})
			p.publish(model(2, 2*block)...)
		})
		return nil
	})
	own := blank(want)
	number, err := p.connect().Fetch(context.Background(), own, 0, ample)
	succeeds(t, err)
	p.locked(func() {
		if !alike(own, want) || number != 1 || p.unpins != 1 {
			t.Errorf("it gave version %d, and unpinned %d times", number, p.unpins)
		}
	})
}

func TestAFetchThatGetsNowhereEnds(t *testing.T) {
	p := newPublisher(t)
	want := model(1, 2*block)
	p.publish(want...)
	p.onTake(func(_ *gateway.Session, request *reads.Take) error {
		p.locked(func() { p.pieces[request.Pieces[0].Digest] = noise(9, block) })
		return nil
	})
	r, own := p.connect(), blank(want)
	_, err := r.Fetch(context.Background(), own, 0, ample)
	failsWith(t, err, status.Argument, "did not come out")
	if !alike(own, blank(own)) {
		t.Error("a wrong block was written")
	}

	p.locked(func() { p.oldest = 2 })
	r.Settings.Timeout = 50 * time.Millisecond
	_, err = r.Fetch(context.Background(), own, 0, ample)
	failsWith(t, err, status.Timeout)
}

func TestAWaitForANewerVersionIsQuiet(t *testing.T) {
	p := newPublisher(t)
	first, second := model(1, block), model(2, block)
	r, own := p.connect(), blank(first)
	_, err := r.Describe(context.Background(), 0, 0)
	failsWith(t, err, status.Timeout, "has published no version")
	p.publish(first...)
	for _, timeout := range []time.Duration{0, 0, 100 * time.Millisecond} {
		p.locked(func() { p.latests = 0 })
		began, number := time.Now(), int64(0)
		sent := p.sends(func() { number, err = r.Fetch(context.Background(), own, 1, timeout) })
		failsWith(t, err, status.Timeout, "no version newer than 1")
		p.locked(func() {
			// A new connection would have cost a Locate, and more bytes.
			if p.latests != 1 || sent > 250 || time.Since(began) < timeout || number != 0 || !alike(own, blank(own)) {
				t.Errorf("a wait of %v took %v, %d requests and %d bytes, or wrote", timeout, time.Since(began), p.latests, sent)
			}
		})
	}
	defer time.AfterFunc(30*time.Millisecond, func() { p.publish(second...) }).Stop()
	if number, err := r.Fetch(context.Background(), own, 1, -1); err != nil || number != 2 || !alike(own, second) {
		t.Errorf("the wait gave version %d and %v", number, err)
	}
	_, err = r.Fetch(context.Background(), own, -1, 0)
	failsWith(t, err, status.Argument, "newer_than")
}

func TestOneReaderFetchesOnSeveralThreads(t *testing.T) {
	p := newPublisher(t)
	want := model(1, 8*block)
	p.publish(want...)
	r := p.connect()
	var fetchers sync.WaitGroup
	for range 4 {
		fetchers.Go(func() { fetches(t, r, blank(want), 1, want) })
	}
	fetchers.Wait()
}

// The version is larger than the cache, so the second reader cannot get its beginning from the first.
func TestALargeVersionNeedsBoundedMemoryAndALateReaderJoinsMidway(t *testing.T) {
	const blocks = 2 * relay.CacheBytes / block
	mapped := func() []byte { // outside the heap that is measured
		memory, err := buffer.Map(blocks * block)
		succeeds(t, err)
		t.Cleanup(func() { buffer.Unmap(memory) })
		return memory
	}
	want, early, late := []versions.Array{arrayOf("a", mapped())}, []versions.Array{arrayOf("a", mapped())}, []versions.Array{arrayOf("a", mapped())}
	for i := range blocks {
		copy(want[0].Data[i*block:], fmt.Sprint("block ", i))
	}
	p := newPublisher(t)
	p.publish(want...)
	first, second := p.connect(), p.connect()
	var fetchers sync.WaitGroup
	var once sync.Once
	p.onTake(func(_ *gateway.Session, request *reads.Take) error {
		if request.Pieces[0].Block == blocks-16 {
			once.Do(func() {
				var heap runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&heap)
				if heap.HeapAlloc > relay.CacheBytes+windowBytes+8<<20 {
					t.Errorf("the heap holds %d MiB", heap.HeapAlloc>>20)
				}
				fetchers.Go(func() { fetches(t, second, late, 1, want) })
				await(t, "the second reader follows", func() bool { return second.Stats().BytesFromReaders > block })
				if bytes := second.Stats().BytesFromServers; bytes > block {
					t.Errorf("it began where its leader had nothing, and took %d bytes from the servers", bytes)
				}
			})
		}
		return nil
	})
	fetches(t, first, early, 1, want)
	fetchers.Wait()
}

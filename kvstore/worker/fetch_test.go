package worker_test

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/reader"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// stamped differs from every other version in each block. Those of odd numbers are a delta from the one before.
func stamped(number int64, size int) blob {
	if number%2 == 1 && number > 1 {
		return randomBlob(int(number-1), size).nudged(int(number))
	}
	return randomBlob(int(number), size)
}

func fetchesStamped(from *reader.Reader, into blob, newerThan int64) (int64, error) {
	number, err := from.Fetch(context.Background(), into.arrays(), newerThan, patience)
	if err == nil && (number <= newerThan || !bytes.Equal(into, stamped(number, len(into)))) {
		err = fmt.Errorf("a fetch after version %d gave %d, or other bytes than that has", newerThan, number)
	}
	return number, err
}

func TestReadersFetchWholeVersionsThroughAFailoverAndAMove(t *testing.T) {
	const size = 9*versions.BlockBytes + 5
	j := startJob(t, layout{1, 4, "tcp*2"})
	store := j.open()[0]
	var fetchers sync.WaitGroup
	var fetched [3]atomic.Int64
	var done atomic.Bool
	for i := range fetched {
		from, own := j.connect(), make(blob, size)
		fetchers.Go(func() {
			for !done.Load() && !t.Failed() {
				// One waits for each new version, and the others never rest.
				number, err := fetchesStamped(from, own, fetched[i].Load()*int64(i/2))
				if err != nil {
					t.Error(err)
				}
				fetched[i].Store(number)
			}
		})
	}
	var number int64
	publishUntilAllFetch := func() {
		for since := number; !t.Failed() && min(fetched[0].Load(), fetched[1].Load(), fetched[2].Load()) <= since+2; {
			number++
			if err := publishesAs(store, stamped(number, size), number); err != nil {
				t.Error(err)
			}
		}
	}
	publishUntilAllFetch()
	j.dedicated[0].Done.Cancel()
	publishUntilAllFetch()
	awaitRefill(t, store, 1)
	j.dedicated[1].Drain()
	publishUntilAllFetch()
	if !j.dedicated[1].Done.Wait(patience) {
		t.Error("the server did not drain")
	}
	publishUntilAllFetch()
	done.Store(true)
	check(t, publishesAs(store, stamped(number+1, size), number+1))
	fetchers.Wait()
}

func TestReadersOfAJobRelayDeltasAndPollCheaply(t *testing.T) {
	const size = 16 * versions.BlockBytes
	onLayouts(t, []layout{{1, 0, "auto"}, {1, 2, "tcp@2"}}, func(t *testing.T, j *job) {
		store := j.open()[0]
		readers, owns := []*reader.Reader{j.connect(), j.connect()}, []blob{make(blob, size), make(blob, size)}
		for number := int64(1); number <= 3; number++ {
			check(t, publishesAs(store, stamped(number, size), number))
			for i, from := range readers {
				before := from.Stats().BytesReceived
				_, err := fetchesStamped(from, owns[i], number-1)
				check(t, err)
				if moved := from.Stats().BytesReceived - before; number == 3 && moved > size/20 {
					t.Errorf("a delta cost %d bytes of %d", moved, size)
				}
			}
		}
		if stats := readers[0].Stats(); stats.BytesRelayed < size {
			t.Errorf("the first reader has %+v", stats)
		}
		for _, timeout := range []time.Duration{0, 20 * time.Millisecond} {
			before := readers[0].Stats().BytesSent
			_, err := readers[0].Fetch(context.Background(), owns[0].arrays(), 3, timeout)
			check(t, failsWith(err, status.Timeout, "the newest is 3"))
			if sent := readers[0].Stats().BytesSent - before; sent > 200 {
				t.Errorf("a wait of %v sent %d bytes", timeout, sent)
			}
		}
	})
}

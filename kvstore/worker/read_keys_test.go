package worker_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reader"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func readKey(from *reader.Reader, key int, out tensor.Tensor) error {
	return from.Pull(context.Background(), []string{fmt.Sprint(key)}, list(out))
}

// uniform gives the one value that every element has.
func uniform(of tensor.Tensor) (float32, error) {
	values := tensor.View[float32](of.Data)
	if !bytes.Equal(of.Data[4:], of.Data[:len(of.Data)-4]) {
		return 0, fmt.Errorf("the values are a mix, from %v to %v", slices.Min(values), slices.Max(values))
	}
	return values[0], nil
}

// readsWholeRounds is for a key whose every round sets all its elements to one number, which grows.
func readsWholeRounds(from *reader.Reader, key int, of tensor.Spec, seen *atomic.Int64) func() error {
	out := zeros(of)
	return func() error {
		if err := readKey(from, key, out); err != nil {
			return err
		}
		value, err := uniform(out)
		if earlier := seen.Swap(int64(value)); err == nil && int64(value) < earlier {
			err = fmt.Errorf("it read %v after %v", value, earlier)
		}
		return err
	}
}

func pushRounds(t *testing.T, stores []*worker.Store, of tensor.Spec, first, end int) {
	t.Helper()
	each(t, stores, func(_ int, store *worker.Store) (err error) {
		for round := first; err == nil && round < end; round++ {
			err = pushPull(store, 0, filled(of, float32(round))).wait()
			if round%3 == 0 {
				err = cmp.Or(err, began(store.SendBarrier()).wait())
			}
		}
		return err
	})
}

func TestAReaderPullsKeysOfEveryTypeAndSize(t *testing.T) {
	onLayouts(t, []layout{{1, 0, "auto"}, {2, 3, "auto@2"}}, func(t *testing.T, j *job) {
		stores, from := j.open(), j.connect()
		specs := []tensor.Spec{floats(0), spec(tensor.Float64), spec(tensor.BFloat16, 300, 70), floats(9*chunk + 1), spec(tensor.Int64, 5000)}
		var names []string
		var outs []tensor.Tensor
		for key, of := range specs {
			initEverywhere(t, stores, key, of)
			each(t, stores, func(_ int, store *worker.Store) error { return pushPull(store, key, summed(of, 3)).wait() })
			names = append(names, fmt.Sprint(key), fmt.Sprint(key))
			outs = append(outs, zeros(of), zeros(of))
		}
		check(t, from.Pull(context.Background(), names, outs))
		for _, out := range outs {
			check(t, holds(out, slices.Repeat([]int{3}, len(stores))...))
		}
	})
}

func TestAPulledKeyIsOfOneRound(t *testing.T) {
	for transport, adjust := range map[string]func(*worker.Options){"tcp@2": func(*worker.Options) {}, "auto*2": deterministic, "auto": elastic} {
		t.Run(transport, func(t *testing.T) {
			j, of := startJob(t, layout{2, 3, transport}), floats(2*chunk)
			stores := j.open(adjust)
			each(t, stores, func(_ int, store *worker.Store) error { return initKey(store, 0, zeros(of)).wait() })
			var seen [2]atomic.Int64
			from := j.connect()
			stops := []func(){keepReading(t, readsWholeRounds(from, 0, of, &seen[0])), keepReading(t, readsWholeRounds(from, 0, of, &seen[1]))}
			pushRounds(t, stores, of, 1, 60)
			for i, stop := range stops {
				if stop(); seen[i].Load() != 2*59 {
					t.Errorf("a reader ended on %d", seen[i].Load())
				}
			}
		})
	}
}

// slowPull is a reader that has had a key's only part watched, and has yet to read it.
type slowPull struct {
	client *gateway.Client
	run    reads.Run
}

// beginSlowPull needs a store whose first key has one part.
func beginSlowPull(t *testing.T, attempt *reader.Attempt) slowPull {
	directory := attempt.Routes.Partitions[protocol.DirectoryPartition]
	client, err := attempt.Client(directory.Address)
	check(t, err)
	data, err := client.Call(reads.Lookup{At: directory.At, Names: []string{"0"}}, nil, nil, nil)
	check(t, err)
	layouts, err := reads.ReadLayouts(data)
	check(t, err)
	place, watched := layouts[0].Parts[0], reads.Watched{}
	part := reads.Part{At: attempt.Routes.Partitions[place.Partition].At, Key: layouts[0].ID}
	_, err = client.Call(reads.Watch{Parts: []reads.Part{part}}, nil, &watched, nil)
	check(t, err)
	return slowPull{client, reads.Run{Part: part, Count: place.Chunks, Before: watched.Next[0]}}
}

func (p slowPull) finish(of tensor.Spec) (float32, error) {
	data, err := p.client.Call(reads.ReadChunks{Runs: []reads.Run{p.run}}, nil, nil, nil)
	if err != nil {
		return 0, err
	}
	return uniform(tensor.Tensor{Spec: of, Data: data})
}

func TestAFrozenReaderHoldsNoRoundBackAndKeepsBoundedMemory(t *testing.T) {
	of, usual := floats(4*chunk), server.LeastKeptBytes
	server.LeastKeptBytes = 4 * of.Bytes()
	t.Cleanup(func() { server.LeastKeptBytes = usual })
	j := startJob(t, layout{1, 1, "tcp"})
	stores := j.open()
	check(t, initKey(stores[0], 0, zeros(of)).wait())
	check(t, j.connect().Retry(context.Background(), "a test", func(attempt *reader.Attempt) error {
		pushRounds(t, stores, of, 1, 3)
		first, second, ahead := beginSlowPull(t, attempt), beginSlowPull(t, attempt), beginSlowPull(t, attempt)
		ahead.run.Before = ahead.run.Before.Next() // as if another part had got further
		pushRounds(t, stores, of, 3, 6)
		for i, slow := range []slowPull{first, second, ahead} {
			if got, err := slow.finish(of); err != nil || got != float32(2+i/2) {
				t.Errorf("reader %d got %v, %v", i, got, err)
			}
		}
		frozen, before := beginSlowPull(t, attempt), mappedBytes(j.dedicated[0])
		pushRounds(t, stores, of, 6, 50)
		if grown := mappedBytes(j.dedicated[0]) - before; grown > 2*server.LeastKeptBytes {
			t.Errorf("the server's memory grew by %d bytes", grown)
		}
		if _, err := frozen.finish(of); !errors.As(err, new(*gateway.NotHere)) {
			t.Errorf("a reader that slept through many rounds got %v", err)
		}
		return nil
	}))
}

func TestAReadersMalformedRequestsAreRefused(t *testing.T) {
	j, of := startJob(t, layout{1, 1, "auto"}), spec(tensor.Float32, 4096, 16)
	check(t, initKey(j.open()[0], 0, zeros(of)).wait())
	check(t, j.connect().Retry(context.Background(), "a test", func(attempt *reader.Attempt) error {
		_, err := j.connect().KeyInfo(context.Background(), "0")
		check(t, err)
		for name, change := range map[string]func(reads.Run) []reads.Run{
			"past its end": func(run reads.Run) []reads.Run { run.Count++; return []reads.Run{run} },
			"out of turn":  func(run reads.Run) []reads.Run { run.First, run.Count = 1, 1; return []reads.Run{run} },
			"twice":        func(run reads.Run) []reads.Run { return []reads.Run{run, run} },
			"not watched":  func(run reads.Run) []reads.Run { run.Key++; return []reads.Run{run} },
		} {
			slow := beginSlowPull(t, attempt)
			_, err := slow.client.Call(reads.ReadChunks{Runs: change(slow.run)}, nil, nil, nil)
			if failsWith(err, status.CodeOf(err), "a reader asked") != nil {
				t.Errorf("chunks %s gave %v", name, err)
			}
		}
		// Each repeat would raise what the server keeps for the session.
		twice := beginSlowPull(t, attempt)
		if _, err := twice.client.Call(reads.Watch{Parts: []reads.Part{twice.run.Part, twice.run.Part}}, nil, nil, nil); !errors.As(err, new(*status.Error)) {
			t.Errorf("two watches of one part gave %v", err)
		}
		slow := beginSlowPull(t, attempt)
		for count, id := range map[int]int64{-1: 0, 1: 4096, 2: 0} {
			_, err := slow.client.Call(reads.ReadRows{Parts: []reads.Rows{{Part: slow.run.Part, Count: count}}}, tensor.BytesOf([]int64{id}), nil, nil)
			if !errors.As(err, new(*status.Error)) {
				t.Errorf("%d rows with id %d gave %v", count, id, err)
			}
		}
		_, err = slow.finish(of)
		return err
	}))
}

func TestAReaderListsEveryUsersKeyInPages(t *testing.T) {
	onLayouts(t, []layout{{2, 1, "auto"}, {2, 2, "auto*2"}}, func(t *testing.T, j *job) {
		stores, from := j.open(), j.connect()
		if names, err := from.Keys(context.Background()); err != nil || len(names) > 0 {
			t.Fatalf("an empty store lists %v, %v", names, err)
		}
		all := append(keys(-3, 3), keyNamed("3"), keyNamed(""), keyNamed("allreduce \xff"))
		for i := range 600 { // Their names fill more than one request.
			all = append(all, keyNamed(fmt.Sprint(i, strings.Repeat("<", 600))))
		}
		each(t, stores, func(_ int, store *worker.Store) error {
			return cmp.Or(began(store.Init(all, slices.Repeat(list(vector(4)), len(all)))).wait(),
				setCodec(store, parameters{"type": "int8"}), allReduce(store, "hidden", zeros(floats(chunk))).wait())
		})
		var want []string
		var outs []tensor.Tensor
		for _, key := range all {
			want, outs = append(want, key.String()), append(outs, vector(0))
		}
		names, err := from.Keys(context.Background())
		check(t, cmp.Or(err, from.Pull(context.Background(), want, outs)))
		if !slices.Equal(slices.Sorted(slices.Values(names)), slices.Sorted(slices.Values(want))) {
			t.Errorf("the reader lists %d keys, which are not the %d that were made", len(names), len(want))
		}
		if slices.ContainsFunc(outs, func(out tensor.Tensor) bool { return !bytes.Equal(out.Data, vector(4).Data) }) {
			t.Errorf("a pull of many keys missed one")
		}
		_, err = from.KeyInfo(context.Background(), worker.Key{Name: "hidden", Reduced: floats(chunk).String()}.String())
		check(t, failsWith(err, status.Argument, "unknown"))
	})
}

func TestAKeyIsNeverSeenHalfMadeOrHalfLoaded(t *testing.T) {
	onLayouts(t, []layout{{2, 2, "tcp@2"}, {2, 2, "auto*2"}}, func(t *testing.T, j *job) {
		of, rows := floats(16*chunk), embedding{key: keys(2)[0], options: table.Spec{Dim: 64}, span: 6000}
		savers := startJob(t, layout{1, 0, "auto"}).open()
		check(t, cmp.Or(initKey(savers[0], 0, filled(of, 2)).wait(), initKey(savers[0], 1, filled(of, 2)).wait(), rows.create(savers[0])))
		saved := filled(spec(tensor.Float32, int64(rows.span), 64), 2)
		check(t, finished(savers[0].SetRows(rows.key, idList(rows.allIDs())[0], saved)))
		folder, stores, from := saveAll(t, savers), j.open(), j.connect()

		// Key 0 is made by init and then replaced. The load makes the others, which are zeros until their turns.
		var stops []func()
		var loaded atomic.Bool
		for key, out := range list(zeros(of), zeros(of), zeros(saved.Spec)) {
			stops = append(stops, keepReading(t, func() (err error) {
				final := loaded.Load()
				if key < 2 {
					err = readKey(from, key, out)
				} else {
					err = from.PullRows(context.Background(), []string{"2"}, idList(rows.allIDs()), list(out))
				}
				if !final && failsWith(err, status.Argument, "unknown") == nil {
					return nil
				}
				value, mixed := uniform(out)
				if err = cmp.Or(err, mixed); err == nil && value != 2 && (final || key > 0 || value != 1) {
					err = fmt.Errorf("key %d was read as %v", key, value)
				}
				return err
			}))
		}
		each(t, stores, func(_ int, store *worker.Store) error { return initKey(store, 0, filled(of, 1)).wait() })
		loadAll(t, stores, folder)
		loaded.Store(true)
		loadAll(t, stores, folder)
		for _, stop := range stops {
			stop()
		}
	})
}

func TestReadersFollowALossAJoinAndADrain(t *testing.T) {
	j, of := startJob(t, layout{2, 3, "tcp*2"}), floats(2*chunk)
	stores, from := j.open(), j.connect()
	m := embedding{key: keyNamed("t"), options: table.Spec{Dim: 8}, class: "sgd", span: 500, batch: 400}
	each(t, stores, func(_ int, store *worker.Store) error { return initKey(store, 0, zeros(of)).wait() })
	trainAll(t, stores, []embedding{m}, 0, 2)
	want := m.look(t, stores[0]).rows
	var seen atomic.Int64
	stopKeys, stopRows := keepReading(t, readsWholeRounds(from, 0, of, &seen)), keepReading(t, func() error {
		rows, err := m.read(from, m.allIDs()...)
		names, listErr := from.Keys(context.Background())
		if err = cmp.Or(err, listErr); err == nil && (!slices.Equal(rows, want) || len(names) != 2) {
			err = fmt.Errorf("the rows have changed, or the keys %v", names)
		}
		time.Sleep(time.Millisecond)
		return err
	})
	round := 1
	trainUntil := func(what string, holds func() bool) {
		eventually(t, what, func() bool {
			pushRounds(t, stores, of, round, round+2)
			round += 2
			return holds()
		})
		eventually(t, "the reader has the last round", func() bool { return seen.Load() == int64(2*(round-1)) || t.Failed() })
	}

	stopped := stopAfter(t, j.dedicated[0], 3*of.Bytes())
	trainUntil("the copies are made again", func() bool { return stores[0].Stats().Failovers == 1 && stores[0].Stats().Copies == 2 })
	stopped()

	settings := j.settings(config.Server, 0)
	settings.Rank, settings.Joins = config.Unset, true
	added, err := worker.NewProcess().RunServer(settings, nil)
	check(t, err)
	j.roles = append(j.roles, added.Done)
	trainUntil("the new server has readers", func() bool { return statsOf(added).ReaderBytesSent > uint64(of.Bytes()) })

	j.dedicated[1].Drain()
	trainUntil("the server has drained", func() bool { return j.dedicated[1].Done.Wait(0) })
	stopKeys()
	stopRows()
}

package worker_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/reader"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// startJobWithStorage has no dedicated servers, whose settings would be fixed before the folder is.
func startJobWithStorage(t *testing.T, workers int, transport string) *job {
	storage := t.TempDir()
	j := startJob(t, layout{workers, 0, transport})
	j.storage = storage
	return j
}

func (m embedding) allIDs() (ids []int64) {
	for number := range m.span {
		ids = append(ids, m.id(number))
	}
	return ids
}

func (m embedding) read(from *reader.Reader, ids ...int64) ([]float32, error) {
	rows := make([]float32, len(ids)*m.options.Dim)
	return rows, from.PullRows(context.Background(), []string{m.key.String()}, idList(ids), list(matrix(rows, m.options.Dim)))
}

// keepReading calls read again and again on a goroutine. Its result waits for a further whole call, and stops it.
func keepReading(t *testing.T, read func() error) (stop func()) {
	var last atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for ends := false; !ends; {
			ends = last.Load()
			if err := read(); err != nil {
				t.Errorf("a reader failed: %v", err)
				return
			}
		}
	})
	stop = func() {
		last.Store(true)
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func everyKindOfRows() (model []embedding) {
	for name, options := range map[string]table.Spec{
		"plain": {}, "bfloat16": {DType: table.BFloat16}, "float16": {DType: table.Float16},
		"evicting": {MaxRows: 400, Evict: true}, "admitting": {AdmitAfter: 2}, "ageing": {MaxAge: 2},
		"on disk": {MaxMemory: 64 << 10}, "evicting on disk": {MaxMemory: 64 << 10, MaxRows: 1000, Evict: true},
	} {
		options.Dim, options.Initializer, options.Scale, options.Seed = 32, table.Uniform, 1, 7
		model = append(model, embedding{key: keyNamed(name), options: options, class: "adagrad", span: 1500, batch: 150})
	}
	slices.SortFunc(model, func(a, b embedding) int { return cmp.Compare(a.key.Name, b.key.Name) })
	return append(model, embedding{key: keyNamed("2-D"), options: table.Spec{Dim: 32}, dense: true, class: "adam", span: 1500, batch: 150})
}

func TestReadersSeeAWorkersRowsAndLeaveNoTrace(t *testing.T) {
	for _, transport := range []string{"auto@2", "auto*2"} {
		t.Run(transport, func(t *testing.T) {
			model := everyKindOfRows()
			alone, j := startJobWithStorage(t, 2, transport).open(deterministic), startJobWithStorage(t, 2, transport)
			stores, from := j.open(deterministic), j.connect()
			trainAll(t, alone, model, 0, 8)
			trainAll(t, stores, model, 0, 1)
			for _, m := range model {
				// It reads in another order than the pushes, which would change what is evicted if reading counted.
				ids := m.allIDs()
				slices.Reverse(ids)
				read := func() error {
					_, err := m.read(from, ids...)
					return err
				}
				stop := keepReading(t, read)
				for step := 1; step < 8; step++ {
					trainAll(t, stores, []embedding{m}, step, step+1)
					check(t, read())
				}
				stop()
				rows, err := m.read(from, m.allIDs()...)
				check(t, err)
				got, want := m.look(t, stores[0]), m.look(t, alone[0])
				got.info.Fetched, got.info.Stalls = want.info.Fetched, want.info.Stalls
				if !slices.Equal(rows, got.rows) {
					t.Errorf("a reader and a worker see other rows of %v", m.key)
				}
				if !slices.Equal(got.rows, want.rows) || got.info != want.info {
					t.Errorf("readers changed the training of %v: %+v, want %+v", m.key, got.info, want.info)
				}
			}
		})
	}
}

func TestReadingRowsOnDiskNeitherStallsALoopNorEmptiesItsCache(t *testing.T) {
	j := startJobWithStorage(t, 1, "auto")
	store, from := j.open()[0], j.connect()
	m := embedding{key: keyNamed("t"), options: table.Spec{Dim: 64, MaxMemory: 1 << 20}, class: "sgd", span: 24_000}
	check(t, m.create(store))
	values := make([]float32, m.span*64)
	for i := range values {
		values[i] = float32(i)
	}
	ids := m.allIDs()
	check(t, finished(store.SetRows(m.key, idList(ids)[0], matrix(values, 64))))
	stats := func() (info worker.TableInfo) {
		check(t, finished(store.TableInfo(m.key, &info)))
		return info
	}
	trainHotRows := func() {
		check(t, m.push(store, ids[:200], make([]float32, 200*64)))
		_, err := m.pull(store, ids[:200]...)
		check(t, err)
	}
	for range 6 {
		trainHotRows()
	}
	before := stats()
	rows, err := m.read(from, ids...)
	check(t, err)
	read := stats()
	trainHotRows()
	switch after := stats(); {
	case !slices.Equal(rows, values):
		t.Errorf("the rows are not those that were set")
	case read.Fetched-before.Fetched < int64(m.span)/2 || read.Stalls != before.Stalls:
		t.Errorf("the reader had %d rows fetched, and %d read on the loop", read.Fetched-before.Fetched, read.Stalls-before.Stalls)
	case after.Fetched-read.Fetched > 20:
		t.Errorf("the reader pushed %d of 200 hot rows out of the cache", after.Fetched-read.Fetched)
	}
}

func TestAReaderNeverSeesATornRow(t *testing.T) {
	const width = 4096
	for name, adjust := range map[string]func(*worker.Options){"sync": deterministic, "async": asynchronous(-1)} {
		t.Run(name, func(t *testing.T) {
			j := startJob(t, layout{2, 2, "auto*2"})
			stores, from, ids := j.open(adjust), j.connect(), []int64{0, 1, 2, 3, 4, 5, 6, 7}
			each(t, stores, func(_ int, store *worker.Store) error {
				return cmp.Or(initKey(store, 0, zeros(spec(tensor.Float32, 8, width))).wait(),
					began(store.InitTable(keys(1)[0], table.Spec{Dim: width})).wait())
			})
			out := zeros(spec(tensor.Float32, 16, width))
			outs := list(matrix(tensor.View[float32](out.Data)[:8*width], width), matrix(tensor.View[float32](out.Data)[8*width:], width))
			stop := keepReading(t, func() error {
				err := from.PullRows(context.Background(), []string{"0", "1"}, slices.Concat(idList(ids), idList(ids)), outs)
				for row := range slices.Chunk(tensor.View[float32](out.Data), width) {
					if slices.Min(row) != slices.Max(row) {
						return fmt.Errorf("a row holds both %v and %v", slices.Min(row), slices.Max(row))
					}
				}
				return err
			})
			each(t, stores, func(_ int, store *worker.Store) (err error) {
				for step := 0; err == nil && step < 60; step++ {
					rows := filled(outs[0].Spec, float32(step))
					err = began(store.PushRows(keys(0, 1), slices.Concat(idList(ids), idList(ids)), list(rows, rows), 0)).wait()
				}
				return cmp.Or(err, began(store.Barrier()).wait())
			})
			stop()
		})
	}
}

func TestAReaderSeesOnlyWhatHasCommitted(t *testing.T) {
	j := startJob(t, layout{1, 2, "auto*2"})
	store, from := j.open()[0], j.connect()
	check(t, initKey(store, 0, filled(spec(tensor.Float32, 1, 1), 1)).wait())
	m := embedding{key: keys(0)[0], options: table.Spec{Dim: 1}}
	read := func() float32 {
		rows, err := m.read(from, 0)
		check(t, err)
		return rows[0]
	}
	read()
	before, primary := statsOf(j.dedicated[1]).ReaderBytesReceived, 0
	read()
	if statsOf(j.dedicated[1]).ReaderBytesReceived > before {
		primary = 1
	}
	var pushed pending
	whileStopped([]*node.Node{j.dedicated[1-primary]}, func() {
		received := statsOf(j.dedicated[primary]).BytesReceived
		pushed = pushPull(store, 0, filled(spec(tensor.Float32, 1, 1), 2))
		eventually(t, "the push has arrived", func() bool { return statsOf(j.dedicated[primary]).BytesReceived > received })
		whole := zeros(spec(tensor.Float32, 1, 1))
		if !pushed.waits() || from.Pull(context.Background(), []string{"0"}, list(whole)) != nil || read() != 1 || !bytes.Equal(whole.Data, vector(1).Data) {
			t.Errorf("a reader saw a value that the backup lacks, or waited for it")
		}
	})
	check(t, pushed.wait())
	if got := read(); got != 2 {
		t.Errorf("after the commit the reader saw %v", got)
	}
}

func TestAReaderTakesAMillionIDsOfAnyShapeWithRepeats(t *testing.T) {
	const height, count = 300_000, 1_000_000
	j := startJob(t, layout{1, 2, "auto@2"})
	store, from := j.open()[0], j.connect()
	value := zeros(spec(tensor.Int32, height, 2))
	for i := range tensor.View[int32](value.Data) {
		tensor.View[int32](value.Data)[i] = int32(i)
	}
	check(t, initKey(store, 0, value).wait())
	ids, out := zeros(spec(tensor.Int64, 100, 10, 1000)), zeros(spec(tensor.Int32, 100, 10, 1000, 2))
	for i := range count {
		tensor.View[int64](ids.Data)[i] = int64(i) * 7919 % height
	}
	scalar, one := tensor.Tensor{Spec: spec(tensor.Int64), Data: tensor.BytesOf([]int64{5})}, zeros(spec(tensor.Int32, 2))
	none := zeros(spec(tensor.Int32, 0, 2))
	check(t, from.PullRows(context.Background(), []string{"0", "0", "0"}, list(ids, scalar, idList(nil)[0]), list(out, one, none)))
	for i, got := range tensor.View[int32](out.Data) {
		if want := int32(2*tensor.View[int64](ids.Data)[i/2]) + int32(i%2); got != want {
			t.Fatalf("element %d is %d, want %d", i, got, want)
		}
	}
	if got := tensor.View[int32](one.Data); !slices.Equal(got, []int32{10, 11}) {
		t.Errorf("the row of a scalar id is %v", got)
	}
	if received := from.Stats().BytesReceived; received > 2*height*8 {
		t.Errorf("%d bytes came, so repeated ids travelled", received)
	}
	check(t, cmp.Or(from.PullRows(context.Background(), nil, nil, nil), from.Pull(context.Background(), nil, nil)))
}

func TestAReaderRefusesArgumentsAsAWorkerDoes(t *testing.T) {
	j := startJob(t, layout{1, 1, "auto"})
	store, from, ctx := j.open()[0], j.connect(), context.Background()
	check(t, failsWith(from.Pull(ctx, []string{"0"}, list(vector(1))), status.Argument, "key 0 is unknown"))
	check(t, waitAll(initKey(store, 0, zeros(spec(tensor.Float32, 4, 2))), initKey(store, 1, vector(1, 2)),
		began(store.InitTable(keys(2)[0], table.Spec{Dim: 2, Height: 9}))))
	same := func(got, want error) {
		t.Helper()
		if status.CodeOf(want) != status.Argument || status.CodeOf(got) != status.Argument || !strings.HasSuffix(got.Error(), want.Error()) {
			t.Errorf("a reader got %v, and a worker %v", got, want)
		}
	}
	row := matrix([]float32{7, 7}, 2)
	for _, c := range []struct {
		key      int
		ids, out tensor.Tensor
	}{
		{0, idList([]int64{4})[0], row}, {0, idList([]int64{-1})[0], row}, {2, idList([]int64{9})[0], row}, {1, idList([]int64{0})[0], row},
		{0, zeros(spec(tensor.Int32, 1)), row}, {0, idList([]int64{0, 1})[0], row},
		{2, idList([]int64{0})[0], zeros(spec(tensor.Float64, 1, 2))}, {2, idList([]int64{0})[0], zeros(spec(tensor.Float32, 1, 3))},
	} {
		got := from.PullRows(ctx, []string{"0", fmt.Sprint(c.key)}, list(idList([]int64{0})[0], c.ids), list(row, c.out))
		same(got, began(store.PullRows(keys(c.key), list(c.ids), list(c.out), 0)).wait())
	}
	if !bytes.Equal(row.Data, vector(7, 7).Data) {
		t.Errorf("a call that was refused wrote to an output")
	}
	for key, out := range []tensor.Tensor{zeros(floats(8)), zeros(spec(tensor.Float64, 2)), row} {
		same(from.Pull(ctx, []string{fmt.Sprint(key)}, list(out)), pull(store, key, out).wait())
	}
	_, err := from.KeyInfo(ctx, `"0"`)
	check(t, failsWith(err, status.Argument, `key "0" is unknown`))
	if of, err := from.KeyInfo(ctx, "2"); err != nil || !of.Equal(spec(tensor.Float32, 0, 2)) {
		t.Errorf("the table is described as %v, %v", of, err)
	}
}

func TestBusyReadersTakeTurnsWithTraining(t *testing.T) {
	j := startJob(t, layout{1, 1, "auto"})
	store, from := j.open()[0], j.connect()
	m := embedding{key: keyNamed("t"), options: table.Spec{Dim: 64, Initializer: table.Normal, Scale: 1}, span: 2000, batch: 10}
	check(t, m.create(store))
	var stops []func()
	for range 8 {
		stops = append(stops, keepReading(t, func() error {
			_, err := m.read(from, m.allIDs()...)
			return err
		}))
	}
	eventually(t, "the readers are connected", func() bool { return statsOf(j.dedicated[0]).Readers >= 2 })
	for step := range 5 {
		check(t, m.train(store, step, step+1))
	}
	for _, stop := range stops {
		stop()
	}
	if stats := statsOf(j.dedicated[0]); stats.ReaderBytesSent < 7*2000*256 || stats.ReaderBytesReceived < 8*2000*8 || stats.BytesSent > 2000*256 {
		t.Errorf("the server's counts are %+v", stats)
	}
	from.Close()
	eventually(t, "the server has no readers", func() bool { return statsOf(j.dedicated[0]).Readers == 0 })
}

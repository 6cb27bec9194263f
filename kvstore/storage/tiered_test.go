package storage

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// twins are a table with max_memory, and the same table without.
func twins(t *testing.T, spec table.Spec) (tiered, plain *subject) {
	tiered = newEmptySubject(t, tableLayout(spec))
	spec.MaxMemory = 0
	plain = newEmptySubject(t, tableLayout(spec))
	// A table whose ids go to disk fills its vacant slots in another order.
	tiered.unordered = !spec.Evict && spec.MaxAge == 0
	plain.unordered = tiered.unordered
	return tiered, plain
}

func TestATableOnDiskBehavesAsOneInMemory(t *testing.T) {
	specs := []table.Spec{
		{Dim: 8, MaxMemory: 1},
		{Dim: 33, MaxMemory: 60 << 10, DType: table.Float16},
		{Dim: 16, MaxMemory: 100 << 10, MaxAge: 6, AdmitAfter: 2},
		{Dim: 5, MaxMemory: 30 << 10, MaxRows: 700, Evict: true, DType: table.BFloat16},
		{Dim: 24, MaxMemory: 200 << 10, MaxRows: 1200},
		{Dim: 2, MaxMemory: 16 << 10, AdmitAfter: 2},
	}
	for seed := range seeds(12) {
		spec := specs[seed%uint64(len(specs))]
		spec.Initializer, spec.Scale, spec.Seed = table.Normal, 1, seed
		tiered, plain := twins(t, spec)
		for i, next := range drawChanges(rand.New(rand.NewPCG(seed, 1)), 90) {
			tiered.disk.refused = seed/6%2 == 1 && i%20 > 14
			tiered.disk.indexRefused = seed/6%2 == 1 && i%14 > 8
			tiered.change(next, false)
			plain.change(next, false)
			if i%30 == 29 {
				requireAlike(t, tiered.layout.Table.String(), tiered, plain)
			}
		}
	}
}

// trainer updates a subject's rows under Adam, as a primary would.
type trainer struct {
	*subject
	rows *Table
}

func newTrainer(s *subject) trainer {
	s.disk.lazy = false
	return trainer{s, s.part.(*Table)}
}

func (r trainer) step(seed uint64, ids []int64) (refusal error) {
	var push RowPush
	defer push.Release()
	random, rule := rand.New(rand.NewPCG(seed, 0)), r.ruleOf(1)
	for batch := range slices.Chunk(ids, 100) {
		must(r.t, push.Append(r.pool, r.layout.Form, tensor.Float32, protocol.RowBatch{IDs: batch, Rows: drawValues(random, tensor.Float32, len(batch)*r.layout.Width())}))
	}
	r.fetch(func(rows *Table, wait *table.Fetch) bool { return rows.FetchPushes(wait, []*RowPush{&push}) })
	r.sum.Sum(r.layout.Form, []*RowPush{&push})
	if err := r.rows.FitsDisk(&r.sum, rule); err != nil {
		return err
	}
	must(r.t, r.rows.UpdateRows(&r.sum, rule))
	return nil
}

func idRun(first, count int64) (ids []int64) {
	for id := range count {
		ids = append(ids, first+id)
	}
	return ids
}

func TestChurnNeitherStallsNorGrowsTheFile(t *testing.T) {
	tiered, plain := twins(t, table.Spec{Dim: 16, MaxMemory: 80 << 10})
	cold, warm, random := newTrainer(tiered), newTrainer(plain), rand.New(rand.NewPCG(1, 2))
	for step := range uint64(400) {
		ids := idRun(int64(step)*100%1500, 100)
		for i := 0; step >= 15 && i < len(ids); i++ {
			ids[i] = random.Int64N(1500)
		}
		must(t, errors.Join(cold.step(step, ids), warm.step(step, ids)))
	}
	if stats := cold.rows.rows.Stats(); stats.Stalls > 0 || stats.Fetched < 20_000 || tiered.disk.lookups < 5000 || tiered.disk.bytes > 9*stats.Bytes/8 {
		t.Errorf("after %d lookups, a file of %d bytes holds %+v", tiered.disk.lookups, tiered.disk.bytes, stats)
	}
	requireAlike(t, tiered.layout.Table.String(), tiered, plain)
}

func TestASaveKeepsChangedRowsOnDiskOrFailsAlone(t *testing.T) {
	tiered, plain := twins(t, table.Spec{Dim: 32, MaxMemory: 300 << 10})
	pass := func(seed uint64) {
		for first := int64(0); first < 3000; first += 100 {
			must(t, errors.Join(newTrainer(tiered).step(seed, idRun(first, 100)), newTrainer(plain).step(seed, idRun(first, 100))))
		}
	}
	pass(0)
	tiered.serve(&protocol.HoldSnapshot{Mark: 1})
	plain.serve(&protocol.HoldSnapshot{Mark: 1})
	before := tiered.disk.bytes
	pass(1)
	if !slices.EqualFunc(tiered.readView(1, table.Rows, false, func() {}), plain.readView(1, table.Rows, false, func() {}), slices.Equal) {
		t.Error("the views differ")
	}
	if stats := tiered.part.(*Table).rows.Stats(); stats.Stalls > 0 || tiered.disk.bytes < before+stats.Bytes*9/10 {
		t.Errorf("the files grew from %d bytes to %d, for %+v", before, tiered.disk.bytes, stats)
	}

	tiered.serve(&protocol.HoldSnapshot{Mark: 2})
	tiered.disk.drain()
	tiered.disk.room = before + 100<<10
	pass(2)
	columns := [][]byte{nil, nil, nil, nil, nil}
	if err := tiered.part.View(2).Read(new(protocol.ReadSnapshot), columns); !errors.Is(err, errFull) {
		t.Errorf("with no room, a read gave %v", err)
	}
	requireAlike(t, "the table", tiered, plain)
}

func TestFetchedRowsWaitForEachCallerInACacheThatIsTooSmall(t *testing.T) {
	const callers = 2
	for _, precision := range []table.Precision{table.Float32, table.Float16} {
		s := newEmptySubject(t, tableLayout(table.Spec{Dim: 256, MaxMemory: 200 << 10, DType: precision}))
		r, ids := newTrainer(s), idRun(0, 500)
		must(t, errors.Join(r.step(0, ids), r.step(0, idRun(500, 500))))
		for range callers {
			s.fetch(func(rows *Table, wait *table.Fetch) bool { return rows.FetchIDs(wait, ids) })
		}
		for range callers {
			must(t, r.step(0, idRun(500, 500)))
			s.disk.drain()
			r.rows.ReadRows(ids, make([]byte, 4*256*len(ids)))
		}
		if stats := r.rows.rows.Stats(); stats.Stalls > 0 || stats.Fetched < 500 {
			t.Errorf("%v: got %+v", precision, stats)
		}
	}
}

func TestALaterFetchDoesNotEndAnEarlierOne(t *testing.T) {
	s := newEmptySubject(t, tableLayout(table.Spec{Dim: 256, MaxMemory: 1 << 20}))
	r := newTrainer(s)
	for ids := range slices.Chunk(idRun(0, 4000), 100) {
		must(t, r.step(0, ids))
		s.disk.drain()
	}
	// The third is for the rows that the first is reading, so it needs no read of its own.
	first, second := idRun(0, 20), idRun(20, 20)
	var waits [3]table.Fetch
	for i, ids := range [][]int64{first, second, first} {
		if r.rows.FetchIDs(&waits[i], ids) {
			t.Fatalf("fetch %d found its rows in memory", i)
		}
	}
	for !r.rows.FetchIDs(&waits[1], second) {
		s.disk.step()
	}
	r.rows.ReadRows(second, make([]byte, 4*256*len(second)))
	if stats := r.rows.rows.Stats(); stats.Stalls > 0 {
		t.Errorf("got %+v", stats)
	}
}

func TestPopularRowsStayInMemory(t *testing.T) {
	s := newEmptySubject(t, tableLayout(table.Spec{Dim: 32, MaxMemory: 300 << 10}))
	r := newTrainer(s)
	for step := range int64(60) {
		must(t, r.step(0, append(idRun(-100, 100), idRun(step*50, 50)...)))
	}
	if stats := r.rows.rows.Stats(); stats.Fetched > 100 || stats.Bytes < 4*s.layout.Table.MaxMemory {
		t.Errorf("got %+v", stats)
	}
}

func TestAFullDiskRefusesUpdatesAndLosesNoRow(t *testing.T) {
	for name, fill := range map[string]func(d *memoryDisk, full bool){
		"reserving fails": func(d *memoryDisk, full bool) { d.room = map[bool]int64{true: 200 << 10, false: 1 << 40}[full] },
		"writing fails":   func(d *memoryDisk, full bool) { d.refused = full },
		"indexing fails":  func(d *memoryDisk, full bool) { d.indexRefused = full },
	} {
		t.Run(name, func(t *testing.T) {
			tiered, plain := twins(t, table.Spec{Dim: 32, MaxMemory: 60 << 10})
			cold, warm := newTrainer(tiered), newTrainer(plain)
			fill(tiered.disk, true)
			refused := 0
			for step := range uint64(30) {
				if step == 15 {
					requireAlike(t, tiered.layout.Table.String(), tiered, plain)
					tiered.disk.drain()
					fill(tiered.disk, false)
					if name == "writing fails" { // Only a disk that copies on write does that, and it is not awaited.
						cold.rows.Congested()
						tiered.disk.drain()
					}
				}
				ids := idRun(int64(step)*50, 50)
				switch err := cold.step(step, ids); {
				case err == nil:
					must(t, warm.step(step, ids))
				case step >= 15 || !errors.Is(err, errFull) || !Refused(err):
					t.Fatalf("step %d: %v", step, err)
				default:
					refused++
				}
				tiered.disk.drain()
			}
			if refused == 0 || refused == 15 {
				t.Errorf("%d steps were refused", refused)
			}
			requireAlike(t, tiered.layout.Table.String(), tiered, plain)
		})
	}
}

func TestABackupWithNoDiskKeepsItsRowsUpToABound(t *testing.T) {
	s := newEmptySubject(t, tableLayout(table.Spec{Dim: 4096, MaxMemory: 1 << 20}))
	s.disk.room = 0
	rows, id := s.part.(*Table), int64(0)
	for ; rows.CheckOverflow() == nil && id < 5000; id++ {
		s.serve(&protocol.SetRows{Data: slices.Concat(tensor.BytesOf([]int64{id}), make([]byte, 4*4096))})
	}
	if err := rows.CheckOverflow(); !errors.Is(err, errFull) || id < 4000 {
		t.Errorf("after %d rows: %v", id, err)
	}
}

func TestARowThatCannotBeReadIsAnError(t *testing.T) {
	s := newEmptySubject(t, tableLayout(table.Spec{Dim: 32, MaxMemory: 20 << 10}))
	r := newTrainer(s)
	must(t, r.step(0, idRun(0, 500)))
	s.disk.drain()
	s.disk.broken = true
	if err := s.part.Serve(&protocol.ScanRows{Count: 500}, func(protocol.Message, *buffer.Buffer) { t.Error("a page was sent") }); !errors.Is(err, errBroken) {
		t.Errorf("got %v", err)
	}
}

func TestAnIDThatCannotBeLookedUpIsAnError(t *testing.T) {
	s := newEmptySubject(t, tableLayout(table.Spec{Dim: 1, MaxMemory: 20 << 10}))
	r := newTrainer(s)
	for ids := range slices.Chunk(idRun(0, 2000), 50) {
		must(t, r.step(0, ids))
	}
	s.disk.indexBroken = true
	s.fetch(func(rows *Table, wait *table.Fetch) bool { return rows.FetchIDs(wait, idRun(0, 2000)) })
	if err := r.rows.Err(); !errors.Is(err, errBroken) {
		t.Errorf("got %v", err)
	}
}

// savedRows are for a table of one column.
func savedRows(ids []int64) *protocol.ImportTable {
	var heads []int64
	for _, id := range ids {
		heads = append(heads, id, 0)
	}
	return &protocol.ImportTable{Heads: tensor.BytesOf(heads), Data: make([]byte, 4*len(ids))}
}

// A reservation that fails can take milliseconds, since the file system first gives all that it has.
func TestALoadThatFillsTheDiskSeldomAsksItForMore(t *testing.T) {
	const rows, rowBytes = 20_000, 20
	for _, room := range []int64{rows * rowBytes, rows * rowBytes / 2} {
		s := newEmptySubject(t, tableLayout(table.Spec{Dim: 1, MaxMemory: 1 << 20}))
		s.disk.room = room
		for ids := range slices.Chunk(idRun(0, rows), 1000) {
			s.serve(savedRows(ids))
		}
		if s.disk.failedGrowths > 100 || s.disk.bytes != room {
			t.Errorf("%d reservations failed, and the file has %d of %d bytes", s.disk.failedGrowths, s.disk.bytes, room)
		}
	}
}

func TestALoadLooksUpFewIDsAndStillFindsOneThatWasSavedTwice(t *testing.T) {
	const rows = 10_000
	s := newEmptySubject(t, tableLayout(table.Spec{Dim: 1, MaxMemory: 100 << 10}))
	r := newTrainer(s)
	for ids := range slices.Chunk(idRun(0, rows), 100) {
		s.serve(savedRows(ids))
	}
	if stats := r.rows.rows.Stats(); stats.Rows != rows || stats.Stalls > rows/1000 || s.disk.lookups > rows/20 {
		t.Errorf("%d lookups loaded %+v", s.disk.lookups, stats)
	}
	if err := s.part.Serve(savedRows([]int64{5}), nil); err == nil || !strings.Contains(err.Error(), "twice") {
		t.Errorf("got %v", err)
	}
}

func TestAnOrderFarOverMaxMemoryIsRefused(t *testing.T) {
	s := newEmptySubject(t, tableLayout(table.Spec{Dim: 1, MaxMemory: 1 << 20, MaxAge: 5}))
	if reply := s.serve(&protocol.ReserveRows{Count: 4 << 20}); !strings.Contains(reply[0], "raise max_memory") {
		t.Errorf("got %v", reply)
	}
}

func TestSixteenBitRowsAddUpUpdatesThatAreBelowTheirPrecision(t *testing.T) {
	const dim, steps, update = 512, 400, 0x1p-13
	for _, precision := range []table.Precision{table.Float16, table.BFloat16} {
		s := newEmptySubject(t, tableLayout(table.Spec{Dim: dim, DType: precision, Initializer: table.Uniform, Mean: 1}))
		for range steps {
			var push RowPush
			must(t, push.Append(s.pool, s.layout.Form, tensor.Float32, protocol.RowBatch{IDs: []int64{3}, Rows: tensor.BytesOf(slices.Repeat([]float32{update}, dim))}))
			s.sum.Sum(s.layout.Form, []*RowPush{&push})
			must(t, s.part.UpdateRows(&s.sum, Rule{Adds: true}))
			push.Release()
		}
		row, gained := make([]float32, dim), 0.0
		s.part.ReadRows([]int64{3}, tensor.BytesOf(row))
		for _, value := range row {
			gained += float64(value-1) / dim
		}
		if want := steps * update; gained < 0.92*want || gained > 1.08*want || s.part.Bytes() != 2*dim {
			t.Errorf("%v rows gained %v, not %v, in %d bytes", precision, gained, want, s.part.Bytes())
		}
	}
}

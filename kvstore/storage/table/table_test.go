package table

import (
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
)

func must(t rapid.TB, err error) {
	if t.Helper(); err != nil {
		t.Fatal(err)
	}
}

func open(t testing.TB, spec Spec, servers int) *Table {
	must(t, spec.Check())
	table := New(spec, servers)
	t.Cleanup(table.Free)
	return table
}

// tryPush is a round in which each id occurs once.
func tryPush(table *Table, ids ...int64) ([]int32, error) {
	slots := make([]int32, len(ids))
	return slots, table.Round(ids, slices.Repeat([]uint32{1}, len(ids)), slots)
}

func push(t testing.TB, table *Table, ids ...int64) []int32 {
	t.Helper()
	slots, err := tryPush(table, ids...)
	must(t, err)
	return slots
}

func scanAll[T any](scan func(int, []T) (int, int)) (all []T) {
	var batch [5]T
	for filled, cursor := scan(0, batch[:]); filled > 0; filled, cursor = scan(cursor, batch[:]) {
		all = append(all, batch[:filled]...)
	}
	return all
}

func wantRows(t *testing.T, table *Table, want ...int64) {
	t.Helper()
	var got []int64
	for _, slot := range scanAll(table.Scan) {
		got = append(got, table.ID(slot))
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		t.Fatalf("the rows are %v, want %v", got, want)
	}
}

// onMap lets a test see, and refuse, each mapping.
func onMap(t *testing.T, allow func(size int) bool) {
	t.Cleanup(func() { mapMemory = buffer.Map })
	mapMemory = func(size int) ([]byte, error) {
		if !allow(size) {
			return nil, status.Errorf(status.Resource, "out of memory")
		}
		return buffer.Map(size)
	}
}

func TestARowGoesAfterMaxAgeRoundsWithoutAPush(t *testing.T) {
	table := open(t, Spec{Dim: 1, MaxAge: 2}, 1)
	push(t, table, 1, 2)
	push(t, table)
	wantRows(t, table, 1, 2)
	push(t, table, 2)
	wantRows(t, table, 2)
}

func TestEvictionGoesByPushesAndSparesTheRound(t *testing.T) {
	table := open(t, Spec{Dim: 1, MaxRows: 5, Evict: true}, 2)
	push(t, table, 1, 2, 3)
	push(t, table, 1)
	read(table, 2)
	push(t, table, 4)
	wantRows(t, table, 1, 3, 4)
	if slots := push(t, table, 5, 6, 7, 3); slots[2] != none {
		t.Errorf("the slots are %v", slots)
	}
	wantRows(t, table, 3, 5, 6)
}

func TestAFullTableRefusesClearlyAndRecoversByAge(t *testing.T) {
	table := open(t, Spec{Dim: 1, MaxRows: 4, MaxBytes: 1 << 20, MaxAge: 2}, 2)
	push(t, table, 1, 2)
	_, err := tryPush(table, 1, 3)
	wantError(t, err, status.Resource, "max_rows=4", "share (1 of 2) holds 2 rows, and 3 are needed", "set evict")
	wantRows(t, table, 1, 2)
	push(t, table, 3)
	wantRows(t, table, 3)
}

func TestAShareTooSmallForOneRowIsAnErrorEvenWithEviction(t *testing.T) {
	_, err := tryPush(open(t, Spec{Dim: 64, MaxBytes: 400, Evict: true}, 2), 1)
	wantError(t, err, status.Resource, "max_bytes=400", "a row takes 296 bytes", "raise max_bytes")
}

func TestBytesStayWithinTheBudgetAndUseIt(t *testing.T) {
	const budget = 1 << 20
	table := open(t, Spec{Dim: 8, MaxBytes: 2 * budget, Evict: true, AdmitAfter: 2}, 2)
	must(t, table.SetState(State{Class: "adam", Widths: [3]int{8, 8}}))
	for round := range int64(200) {
		if push(t, table, sequence(round*200, 400)...); table.Stats().Bytes > budget {
			t.Fatalf("round %d: %+v", round, table.Stats())
		}
		push(t, table, sequence(-1000*round-1000, 1000)...) // never seen again
	}
	if stats := table.Stats(); stats.Bytes < budget*99/100 || stats.Evicted == 0 || stats.Rows*(3*8*4) < budget/2 {
		t.Errorf("got %+v", stats)
	}
	if int64(table.rows.used) != table.Stats().Rows || table.candidates.used*candidateBytes > budget/candidateByteDivisor {
		t.Errorf("slots were not reused: %d and %d", table.rows.used, table.candidates.used)
	}
}

func TestRunningOutOfMemoryChangesNothing(t *testing.T) {
	table := open(t, Spec{Dim: 4, Initializer: Uniform, Scale: 1, MaxAge: 1000, AdmitAfter: 2}, 1)
	must(t, table.SetState(State{Class: "a", Widths: [3]int{4}, Initial: [3]float32{7}}))
	ids := sequence(0, 4000)
	push(t, table, ids[:2000]...)
	kept := push(t, table, 0)[0]
	table.Steps = 3
	var allowed int
	onMap(t, func(int) bool { allowed--; return allowed >= 0 })
	for _, change := range []func() error{
		func() error { _, err := tryPush(table, ids...); return err },
		func() error { return table.SetState(State{Class: "b", Widths: [3]int{4, 1, 4}}) },
	} {
		stats, state, rows := table.Stats(), table.State(), read(table, ids...)
		for attempt := 0; ; attempt++ {
			allowed = attempt
			err := change()
			if err == nil && attempt > 2 {
				break
			}
			wantError(t, err, status.Resource)
			if table.Stats() != stats || table.State() != state || table.Steps != 3 || table.Slot(0, kept)[3] != 7 ||
				!slices.Equal(read(table, ids...), rows) {
				t.Fatalf("attempt %d changed the table", attempt)
			}
		}
	}
	wantRows(t, table, ids[:2000]...)
}

func TestSmallTablesStaySmall(t *testing.T) {
	mapped := 0
	onMap(t, func(size int) bool { mapped += size; return true })
	table := open(t, Spec{Dim: 16, MaxRows: 1 << 30, Evict: true}, 1)
	must(t, table.SetState(State{Class: "a", Widths: [3]int{16}}))
	read(table, 1)
	if push(t, table); mapped != 0 {
		t.Errorf("an empty table maps %d bytes", mapped)
	}
	if push(t, table, sequence(0, 50)...); mapped > 5*pageBytes {
		t.Errorf("50 rows map %d bytes", mapped)
	}
}

func TestRowsSurviveGrowthAcrossSlabs(t *testing.T) {
	const dim, count = 12000, 4500
	table := open(t, Spec{Dim: dim}, 1)
	for id := range int64(count) {
		if slot, err := table.Restore(id, 0); err != nil || id%500 == 0 {
			must(t, err)
			fill(table.Weights(slot), float32(id+1))
		}
	}
	for id := int64(0); id < count; id += 500 {
		if row := read(table, id); row[0] != float32(id+1) || row[dim-1] != row[0] {
			t.Errorf("id %d reads from %v to %v", id, row[0], row[dim-1])
		}
	}
	for i, held := range table.weights.slabs {
		if len(table.weights.slabs) != 3 || uintptr(unsafe.Pointer(&held.items[0]))%hugePageBytes != 0 {
			t.Errorf("slab %d of %d is at %p", i, len(table.weights.slabs), held.items)
		}
	}
}

// Small tables never fill their index enough to have long runs, or runs that wrap around its end.
func TestChurnInACrowdedIndexLosesNothing(t *testing.T) {
	const rows, batch = 384, 16
	table := open(t, Spec{Dim: 1, MaxRows: rows, Evict: true}, 1)
	slots := make([]int32, rows+batch)
	for end := int64(batch); end < 50000; end += batch {
		push(t, table, sequence(end-batch, batch)...)
		ids := sequence(end-rows-batch, rows+batch)
		table.rows.findAll(ids, slots)
		for i, id := range ids {
			if live := i >= batch && id >= 0; live != (slots[i] != none) || live && table.ID(slots[i]) != id {
				t.Fatalf("at %d, id %d has slot %d", end, id, slots[i])
			}
		}
	}
}

func TestScanOrderDoesNotPileUpInAnotherIndex(t *testing.T) {
	from, to := open(t, Spec{Dim: 1}, 1), open(t, Spec{Dim: 1}, 1)
	push(t, from, sequence(0, 100000)...)
	probes := 0
	for _, slot := range scanAll(from.Scan) {
		_, err := to.Restore(from.ID(slot), 0)
		must(t, err)
		index, tag := &to.rows.index, tagOf(from.ID(slot))
		probes += (index.seek(tag, index.start(tag)) - index.start(tag) + len(index.items)) % len(index.items)
	}
	if probes > 5*100000 {
		t.Errorf("loading took %d probes", probes)
	}
}

func TestRestoredOrdersAgesOfAnySize(t *testing.T) {
	table := open(t, Spec{Dim: 1, MaxRows: 4, Evict: true}, 1)
	ages := []int64{0, 1, 65535, 65536, 65537, 1 << 32, 1<<48 + 1, maxRestoredAge}
	for _, i := range rand.New(rand.NewPCG(1, 1)).Perm(len(ages)) {
		_, err := table.Restore(int64(i), ages[i])
		must(t, err)
	}
	table.Restored()
	wantRows(t, table, sequence(0, len(ages))...)
	push(t, table)
	wantRows(t, table, 0, 1, 2, 3)
}

func TestBadRestoresAndStateAreRefused(t *testing.T) {
	table := open(t, Spec{Dim: 4, AdmitAfter: 2}, 1)
	push(t, table, 1, 2)
	push(t, table, 1)
	before := table.Stats()
	for _, bad := range []Candidate{{1, 1, 0}, {2, 1, 0}, {3, 1, -1}, {3, 1, maxRestoredAge + 1}} {
		_, err := table.Restore(bad.ID, bad.Age)
		wantError(t, err, status.Argument)
		wantError(t, table.RestoreCandidate(bad), status.Argument)
	}
	wantError(t, table.RestoreCandidate(Candidate{3, 3, 0}), status.Argument, "count of 3")
	wantError(t, table.SetState(State{Class: "a", Widths: [3]int{2}}), status.Argument, "width 2")
	if table.Stats() != before {
		t.Errorf("got %+v", table.Stats())
	}
}

func TestTheSteadyStateAllocatesNothing(t *testing.T) {
	table := open(t, Spec{Dim: 4, Initializer: Normal, MaxRows: 300, Evict: true, MaxAge: 5, AdmitAfter: 2}, 1)
	ids, counts, slots, rows := sequence(0, 200), slices.Repeat([]uint32{1}, 200), make([]int32, 200), make([]float32, 800)
	step := func() {
		for i := range ids {
			ids[i] += 70
		}
		table.Read(ids, rows)
		must(t, table.SetState(State{Class: "a", Widths: [3]int{4}}))
		must(t, table.Round(ids, counts, slots))
	}
	for range 20 {
		step()
	}
	if count := testing.AllocsPerRun(50, step); count != 0 {
		t.Errorf("a step allocates %v times", count)
	}
}

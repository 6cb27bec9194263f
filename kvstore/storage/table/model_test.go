package table

import (
	"cmp"
	"flag"
	"maps"
	"math"
	"os"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "400", "rapid.nofailfile": "true"} {
		_ = flag.Set(name, value)
	}
	os.Exit(m.Run())
}

// entry is a row or a candidate of the model.
type entry struct {
	age, count int64
	turn       int // orders those of one age
	weights    []float32
	state      [3][]float32
}

type entries map[int64]*entry

// shrink drops the oldest until keep are left, but spares this round's.
func (e entries) shrink(keep int) (dropped int64) {
	for _, id := range slices.SortedFunc(maps.Keys(e), func(a, b int64) int {
		return cmp.Or(cmp.Compare(e[b].age, e[a].age), cmp.Compare(e[a].turn, e[b].turn))
	}) {
		if len(e) > keep && e[id].age > 0 {
			delete(e, id)
			dropped++
		}
	}
	return dropped
}

// model is a table made of plain maps, beside the real one.
type model struct {
	table            *Table
	spec             Spec
	servers, turns   int
	state            State
	rows, candidates entries
	evicted          int64
}

func (m *model) mark(e *entry) *entry {
	m.turns++
	e.age, e.turn = 0, m.turns
	return e
}

func (m *model) stale(e *entry) bool { return m.spec.MaxAge > 0 && e.age >= m.spec.MaxAge }

func (m *model) expire() {
	before := len(m.rows)
	for _, set := range []entries{m.rows, m.candidates} {
		maps.DeleteFunc(set, func(_ int64, e *entry) bool { return m.stale(e) })
	}
	m.evicted += int64(before - len(m.rows))
}

func (m *model) first(id int64) []float32 {
	row := make([]float32, m.spec.Dim)
	m.spec.firstValue(id, row)
	return row
}

func (m *model) round(ids []int64, counts []uint32) (accepted bool) {
	room, staying := m.spec.capacity(m.servers, m.state), 0
	for _, e := range m.candidates {
		e.age++
	}
	for id, e := range m.rows {
		if e.age++; !m.stale(e) || slices.Contains(ids, id) {
			staying++
		}
	}
	var admitted []int64
	seen := map[int64]int64{}
	for i, id := range ids {
		if m.spec.admits() {
			seen[id] = min(m.spec.AdmitAfter, int64(counts[i])+cmp.Or(m.candidates[id], &entry{}).count)
		}
		if m.rows[id] == nil && (!m.spec.admits() || seen[id] == m.spec.AdmitAfter) {
			admitted = append(admitted, id)
		}
	}
	if len(admitted) > 0 && (room.rows == 0 || !m.spec.Evict && staying+len(admitted) > room.rows) {
		m.expire()
		return false
	}
	for _, id := range ids {
		m.mark(cmp.Or(m.rows[id], m.candidates[id], &entry{}))
	}
	m.expire()
	m.admit(admitted, room.rows)
	m.count(ids, seen, room.candidates)
	return true
}

func (m *model) admit(ids []int64, room int) {
	if m.spec.Evict {
		m.evicted += m.rows.shrink(room - len(ids))
	}
	for _, id := range ids[:max(0, min(len(ids), room-len(m.rows)))] {
		delete(m.candidates, id)
		m.rows[id] = m.mark(&entry{weights: m.first(id)})
		for which, width := range m.state.Widths {
			m.rows[id].state[which] = slices.Repeat([]float32{m.state.Initial[which]}, width)
		}
	}
}

func (m *model) count(ids []int64, seen map[int64]int64, room int) {
	var added []int64
	for _, id := range ids {
		if e := m.candidates[id]; e != nil {
			e.count = seen[id]
		} else if m.spec.admits() && m.rows[id] == nil {
			added = append(added, id)
		}
	}
	m.candidates.shrink(room - len(added))
	for _, id := range added[:max(0, min(len(added), room-len(m.candidates)))] {
		m.candidates[id] = m.mark(&entry{count: seen[id]})
	}
}

// twins have the same tag.
var twins = func() []int64 {
	owners := map[uint32]int64{}
	for id := int64(100); ; id++ {
		if other, taken := owners[tagOf(id)]; taken {
			return []int64{other, id}
		}
		owners[tagOf(id)] = id
	}
}()

var universe = slices.Concat(twins, []int64{math.MinInt64, math.MaxInt64}, sequence(-8, 24))

func (m *model) push(t *rapid.T) {
	ids := rapid.SliceOfNDistinct(rapid.SampledFrom(universe), 0, 12, rapid.ID).Draw(t, "ids")
	var counts []uint32
	if m.spec.admits() {
		counts = rapid.SliceOfN(rapid.SampledFrom([]uint32{1, 1, 1, 2, math.MaxUint32}), len(ids), len(ids)).Draw(t, "counts")
	}
	slots := make([]int32, len(ids))
	err := m.table.Round(ids, counts, slots)
	if accepted := m.round(ids, counts); !accepted && status.CodeOf(err) == status.Resource {
		return
	} else if !accepted || err != nil {
		t.Fatalf("got %v, but the model's verdict is %v", err, accepted)
	}
	for i, id := range ids {
		row := m.rows[id]
		if (row == nil) != (slots[i] == none) {
			t.Fatalf("id %d has slot %d, but the model has %v", id, slots[i], row)
		} else if row == nil {
			continue
		}
		row.weights[0]++
		m.table.Weights(slots[i])[0]++
		for which, part := range row.state {
			if len(part) > 0 {
				part[len(part)-1] += float32(i)
				m.table.Slot(which, slots[i])[len(part)-1] += float32(i)
			}
		}
	}
}

func (m *model) setState(t *rapid.T) {
	asked := State{Class: rapid.SampledFrom([]string{"", "a", "a", "b"}).Draw(t, "class")}
	next, same := asked, asked.Class != "" && asked.Class == m.state.Class
	if same {
		next = m.state
	}
	for which := range asked.Widths {
		if asked.Class != "" && rapid.Bool().Draw(t, "used") {
			asked.Widths[which] = rapid.SampledFrom([]int{1, m.spec.Dim}).Draw(t, "width")
			asked.Initial[which] = float32(rapid.IntRange(0, 2).Draw(t, "initial"))
			next.Widths[which], next.Initial[which] = asked.Widths[which], asked.Initial[which]
		}
	}
	m.table.Steps = 1
	err := m.table.SetState(asked)
	room := m.spec.capacity(m.servers, next).rows
	refused := !m.spec.Evict && room < min(len(m.rows), m.spec.capacity(m.servers, m.state).rows)
	if refused != (err != nil) || (m.table.Steps == 1) != (asked.Class == m.state.Class || refused) {
		t.Fatalf("got %v and %d steps", err, m.table.Steps)
	} else if refused {
		return
	}
	for _, row := range m.rows {
		for which, width := range next.Widths {
			if !same || len(row.state[which]) != width {
				row.state[which] = slices.Repeat([]float32{next.Initial[which]}, width)
			}
		}
	}
	m.state = next
}

// reload moves the table through a checkpoint, in any order and to any share of the budget.
func (m *model) reload(t *rapid.T) {
	m.servers = rapid.IntRange(1, 3).Draw(t, "servers")
	old, loaded := m.table, New(m.spec, m.servers)
	defer old.Free()
	m.table, m.evicted = loaded, 0
	must(t, loaded.SetState(old.State()))
	for _, from := range rapid.Permutation(scanAll(old.Scan)).Draw(t, "rows") {
		to, err := loaded.Restore(old.ID(from), old.Age(from))
		must(t, err)
		copy(loaded.Weights(to), old.Weights(from))
		for which, width := range old.State().Widths {
			if width > 0 {
				copy(loaded.Slot(which, to), old.Slot(which, from))
			}
		}
		m.turns++
		m.rows[old.ID(from)].turn = m.turns
	}
	for _, saved := range rapid.Permutation(scanAll(old.ScanCandidates)).Draw(t, "candidates") {
		must(t, loaded.RestoreCandidate(saved))
		m.turns++
		m.candidates[saved.ID].turn = m.turns
	}
	loaded.Restored()
}

func (m *model) compare(t *rapid.T) {
	var want []float32
	for _, id := range universe {
		if row := m.rows[id]; row != nil {
			want = append(want, row.weights...)
		} else if m.spec.admits() {
			want = append(want, make([]float32, m.spec.Dim)...)
		} else {
			want = append(want, m.first(id)...)
		}
	}
	if got := read(m.table, universe...); !slices.Equal(got, want) {
		t.Fatalf("read %v, want %v", got, want)
	}
	stats, slots, candidates := m.table.Stats(), scanAll(m.table.Scan), scanAll(m.table.ScanCandidates)
	if stats != (Stats{Rows: int64(len(m.rows)), Candidates: int64(len(m.candidates)), Evicted: m.evicted, Bytes: stats.Bytes}) || m.table.State() != m.state ||
		len(slots) != len(m.rows) || len(candidates) != len(m.candidates) {
		t.Fatalf("got %+v, %v, %v and %v, want %+v", stats, m.table.State(), slots, candidates, m)
	}
	for _, slot := range slots {
		row := m.rows[m.table.ID(slot)]
		for which, part := range row.state {
			if m.table.Age(slot) != row.age || len(part) > 0 && !slices.Equal(m.table.Slot(which, slot), part) {
				t.Fatalf("id %d differs from %+v", m.table.ID(slot), row)
			}
		}
	}
	for _, got := range candidates {
		if want := m.candidates[got.ID]; want == nil || got.Count != want.count || got.Age != want.age {
			t.Fatalf("got %+v, want %+v", got, want)
		}
	}
}

func TestTableAgreesWithPlainMaps(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		option := func(name string, values ...int64) int64 { return rapid.SampledFrom(values).Draw(t, name) }
		spec := Spec{
			Dim: int(option("dim", 3, 1, 200)), Initializer: Normal, Scale: 1,
			MaxRows: option("max_rows", 0, 14, 5), MaxBytes: option("max_bytes", 0, 1500, 4000),
			MaxAge: option("max_age", 0, 4, 1), AdmitAfter: option("admit_after", 0, 3, 2, 1),
		}
		spec.Evict = spec.Budgeted() && rapid.Bool().Draw(t, "evict")
		must(t, spec.Check())
		m := &model{table: New(spec, 1), spec: spec, servers: 1, rows: entries{}, candidates: entries{}}
		defer func() { m.table.Free() }()
		t.Repeat(map[string]func(*rapid.T){
			"push": m.push, "push again": m.push, "push more": m.push, "set state": m.setState, "reload": m.reload, "": m.compare,
		})
	})
}

package storage

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// readView returns the columns of a list. It reads in small batches, each twice, and calls between before every read.
func (s *subject) readView(mark uint64, list table.List, delta bool, between func()) [][]byte {
	view := s.part.View(mark)
	held := view.Describe()
	entries, planes := held.Changes.Entries[list], held.State.Planes
	if s.dense == nil {
		planes = [][]protocol.Plane{append([]protocol.Plane{protocol.IDPlane, protocol.IDPlane}, planes...), slices.Repeat([]protocol.Plane{protocol.IDPlane}, 3), {protocol.IDPlane}}[list]
	} else if delta {
		planes = append([]protocol.Plane{protocol.IDPlane}, planes...)
	}
	batch, byChunk := 150, s.dense != nil && !delta
	if byChunk {
		entries, batch = int64(len(s.dense.chunks)), 1
	} else if !delta {
		entries = []int64{held.State.Stats.Rows, held.State.Stats.Candidates}[list]
	}
	all := make([][]byte, len(planes))
	for first := 0; first < int(entries); first += batch {
		request := &protocol.ReadSnapshot{List: list, Delta: delta, First: first, Count: min(batch, int(entries)-first), Class: held.State.Class}
		rows := request.Count
		if byChunk {
			rows = s.dense.rowsIn(first)
		}
		var columns [][]byte
		for _, plane := range planes {
			request.Columns = append(request.Columns, protocol.Column{Plane: plane})
			columns = append(columns, make([]byte, rows*s.rowBytes(plane, held.State.Class)))
		}
		for range 2 {
			between()
			s.fetch(func(*Table, *table.Fetch) bool { return view.Fetch(request) })
			must(s.t, view.Read(request, columns))
		}
		for i := range all {
			all[i] = append(all[i], columns[i]...)
		}
	}
	return all
}

func (s *subject) rowBytes(plane protocol.Plane, class string) int {
	switch size := plane.DType(s.layout.Spec.DType).Size(); {
	case plane == protocol.IDPlane:
		return 8
	case plane.IsSlot():
		return size * classWidth(class, s.layout.Width())
	case s.dense == nil:
		return s.layout.Table.DType.DType().Size() * s.layout.Width()
	default:
		return size * s.layout.Width()
	}
}

// model is a part's rows and candidates by id, each as its age and then its other columns.
type model map[int64]modelEntry

type modelEntry struct {
	age  int64
	body string
}

// load adds a view's entries, or applies its delta.
func (m model) load(s *subject, mark uint64, delta bool, between func()) {
	lists := []table.List{table.Removed, table.Rows, table.Candidates}
	if s.dense != nil {
		lists = lists[1:2]
	} else if !delta {
		lists = lists[1:]
	}
	for id, entry := range m {
		m[id] = modelEntry{entry.age + s.part.View(mark).Describe().Changes.Rounds, entry.body}
	}
	for _, list := range lists {
		columns := s.readView(mark, list, delta, between)
		var ids, ages []int64
		if s.dense != nil && !delta {
			for id, end := s.idRange(); id < end; id++ {
				ids = append(ids, id)
			}
		} else {
			ids, columns = tensor.View[int64](columns[0]), columns[1:]
		}
		if ages = make([]int64, len(ids)); s.dense == nil && list != table.Removed {
			ages, columns = tensor.View[int64](columns[0]), columns[1:]
		}
		for i, id := range ids {
			body := []byte{byte(list)}
			for _, column := range columns {
				body = append(body, column[i*len(column)/len(ids):][:len(column)/len(ids)]...)
			}
			if m[id] = (modelEntry{ages[i], string(body)}); list == table.Removed {
				delete(m, id)
			}
		}
	}
}

// requireRows holds the model's weights against what a pull gives.
func (m model) requireRows(s *subject) {
	row := make([]byte, s.layout.ValueFormat().RowBytes)
	for id, entry := range m {
		if s.part.ReadRows([]int64{id}, row); entry.body[0] == byte(table.Rows) && !bytes.HasPrefix([]byte(entry.body[1:]), row) {
			s.t.Fatalf("row %d of the view is not the part's", id)
		}
	}
}

// The original changes while its views are read, and is read by deltas where it can be. Its twin is read whole, at rest.
func checkViews(t *testing.T, seed uint64, layout *protocol.Layout) (deltas int) {
	random := rand.New(rand.NewPCG(seed, 2))
	original, twin, loaded := newSubject(t, layout), newSubject(t, layout), model{}
	var behind []func(*subject)
	rule := random.Uint64()
	changeOne := func() {
		next := change{random.Uint64(), rule}
		apply := func(s *subject) { s.change(next, false) }
		if random.IntN(6) > 0 && original.dense != nil {
			apply = func(s *subject) {
				same := rand.New(rand.NewPCG(next.seed, 0))
				s.pushRows(same, s.drawIDs(same), s.ruleOf(next.rule), false)
			}
		}
		apply(original)
		behind = append(behind, apply)
	}
	since := uint64(0)
	for mark := uint64(1); mark <= 6; mark++ {
		if random.IntN(4) == 0 {
			rule = random.Uint64()
		}
		changeOne()
		for _, apply := range behind {
			apply(twin)
		}
		behind = nil
		original.serve(&protocol.HoldSnapshot{Mark: mark, Since: since})
		if random.IntN(4) == 0 {
			continue // as if the save had failed
		}
		delta := original.part.View(mark).Describe().HasDelta
		if since = mark; delta {
			deltas++
		} else {
			clear(loaded)
		}
		loaded.load(original, mark, delta, func() {
			if len(behind) < 3 && random.IntN(3) == 0 {
				changeOne()
			}
		})
		want := model{}
		twin.serve(&protocol.HoldSnapshot{Mark: mark})
		want.load(twin, mark, false, func() {})
		want.requireRows(twin)
		if !maps.Equal(loaded, want) {
			t.Fatalf("at mark %d, a delta being %v, the view has %d entries and its twin %d, or they differ", mark, delta, len(loaded), len(want))
		}
	}
	return deltas
}

func TestAViewIsThePartAsItWas(t *testing.T) {
	layouts := []*protocol.Layout{
		denseLayout(tensor.Float32, 1000, 16), denseLayout(tensor.BFloat16, 3000, 5), denseLayout(tensor.Float64, 700, 20),
		tableLayout(table.Spec{Dim: 4}), tableLayout(table.Spec{Dim: 3, AdmitAfter: 2, MaxAge: 3}), tableLayout(table.Spec{Dim: 8, MaxRows: 400, Evict: true}),
		tableLayout(table.Spec{Dim: 8, MaxAge: 5, MaxMemory: 40 << 10}), tableLayout(table.Spec{Dim: 8, MaxMemory: 40 << 10}),
	}
	for i, layout := range layouts {
		deltas := 0
		for seed := range seeds(8) {
			t.Run(fmt.Sprint(i, "/", seed), func(t *testing.T) { deltas += checkViews(t, seed, layout) })
		}
		if deltas < 4 {
			t.Errorf("layout %d had only %d deltas", i, deltas)
		}
	}
}

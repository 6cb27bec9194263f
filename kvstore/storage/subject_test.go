package storage

import (
	"encoding/binary"
	"flag"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

var moreSeeds = flag.Uint64("seeds", 0, "how many seeds each property test runs")

func seeds(usual uint64) uint64 { return max(usual, *moreSeeds) }

// subject is a part that takes random changes of every kind. A change is a function of its seeds alone.
type subject struct {
	t        *testing.T
	pool     *buffer.Pool
	layout   *protocol.Layout
	part     Part
	dense    *Dense // nil for a table
	disk     *memoryDisk
	sum      RowSum
	outcomes []string
	// unordered makes observe pass over the order of the rows.
	unordered bool
}

// denseLayout has a part that lacks the key's first chunk, and has its short last one.
func denseLayout(dtype tensor.DType, height, width int64) *protocol.Layout {
	spec := tensor.Spec{DType: dtype, Shape: []int64{height, width}}
	grid := placement.GridOf(spec, false)
	return &protocol.Layout{Form: protocol.Form{Spec: spec}, Grid: grid, Parts: []placement.Part{{First: 1, Chunks: grid.Chunks - 1}}}
}

func tableLayout(spec table.Spec) *protocol.Layout {
	return &protocol.Layout{Form: protocol.TableForm(spec), Parts: make([]placement.Part, 1)}
}

func newEmptySubject(t *testing.T, layout *protocol.Layout) *subject {
	s := &subject{t: t, pool: new(buffer.Pool), layout: layout, disk: newMemoryDisk()}
	// Huge pages would take longer to fault in than the tests take.
	s.pool.Source = func(bufferBytes, _ int) (buffer.Mapping, error) { return buffer.Private(bufferBytes, 4*bufferBytes) }
	if layout.Table == nil {
		s.dense = NewDense(s.pool, layout, layout.Parts[0])
		s.part = s.dense
	} else {
		s.part = NewTable(s.pool, s.disk, layout)
	}
	t.Cleanup(s.close)
	return s
}

func newSubject(t *testing.T, layout *protocol.Layout) *subject {
	s := newEmptySubject(t, layout)
	for range layout.Parts[0].Chunks {
		must(t, s.dense.Fill(nil))
	}
	return s
}

func (s *subject) close() {
	s.part.Free()
	s.disk.drain()
	if s.disk.open > 0 && !s.t.Failed() {
		s.t.Error("a file has leaked")
	}
	s.pool.Trim()
	s.pool.Trim()
	if s.pool.MappedBytes() > 0 && !s.t.Failed() {
		s.t.Error("a buffer has leaked")
	}
	s.pool.Close()
}

// change has a seed for its rule that lasts for a while, so that state builds up.
type change struct{ seed, rule uint64 }

func drawChanges(random *rand.Rand, count int) (changes []change) {
	rule := random.Uint64()
	for range count {
		if random.IntN(8) == 0 {
			rule = random.Uint64()
		}
		changes = append(changes, change{random.Uint64(), rule})
	}
	return changes
}

func (s *subject) ruleOf(seed uint64) Rule {
	rules := []struct {
		class    string
		settings map[string]float64
	}{
		{"", nil}, {"adam", nil}, {"adam", map[string]float64{"amsgrad": 1}}, {"sgd", map[string]float64{"momentum": 0.9}},
		{"rowwise_adagrad", nil}, {"adagrad", map[string]float64{"initial_accumulator_value": 0.5}}, {"ftrl", nil},
	}
	chosen := rules[seed%uint64(len(rules))]
	if chosen.class == "" {
		return Rule{Adds: seed&256 != 0}
	}
	settings, err := optim.New(chosen.class, chosen.settings)
	must(s.t, err)
	return Rule{Optimizer: settings, Contributors: 2}
}

func (s *subject) change(next change, byRecord bool) {
	s.disk.advance()
	random := rand.New(rand.NewPCG(next.seed, 0))
	switch kind := random.IntN(10); {
	case kind == 0:
		s.setRows(random)
	case s.dense == nil && kind < 3:
		s.changeTable(random)
	case s.dense == nil || kind < 5 && next.rule%3 > 0:
		s.pushRows(random, s.drawIDs(random), s.ruleOf(next.rule), byRecord)
	case kind < 8:
		s.updateChunks(random, next.rule)
	default:
		s.changeDense(random)
	}
}

func drawValues(random *rand.Rand, dtype tensor.DType, count int) []byte {
	data := make([]byte, count*dtype.Accumulator().Size())
	for i := range count {
		if dtype == tensor.Float64 {
			tensor.View[float64](data)[i] = random.Float64()
		} else {
			tensor.View[float32](data)[i] = random.Float32()
		}
	}
	if !dtype.IsHalf() {
		return data
	}
	narrowed := make([]byte, 2*count)
	reduce.Narrow(dtype, narrowed, data)
	return narrowed
}

func (s *subject) idRange() (first, end int64) {
	if s.dense == nil {
		return 0, 1500
	}
	return int64(s.layout.Grid.ChunkElements / s.layout.Width()), s.layout.Spec.Shape[0]
}

func (s *subject) drawIDs(random *rand.Rand) []int64 {
	first, end := s.idRange()
	ids := make([]int64, random.Int64N((end-first)/3))
	for i := range ids {
		ids[i] = first + random.Int64N(end-first)
	}
	return ids
}

func (s *subject) pushRows(random *rand.Rand, ids []int64, rule Rule, byRecord bool) {
	form, wide := s.layout.Form, s.layout.Spec.DType.Accumulator()
	var push RowPush
	defer push.Release()
	for batch := range slices.Chunk(ids, 100) {
		given := protocol.RowBatch{IDs: batch, Counts: slices.Repeat([]uint32{1}, len(batch)), Rows: drawValues(random, wide, len(batch)*form.Width())}
		must(s.t, push.Append(s.pool, form, wide, given))
	}
	s.fetch(func(rows *Table, wait *table.Fetch) bool { return rows.FetchPushes(wait, []*RowPush{&push}) })
	sum := &s.sum
	sum.Sum(form, []*RowPush{&push})
	if byRecord {
		payload, err := sum.Encode(s.pool, form)
		must(s.t, err)
		sum = new(RowSum)
		must(s.t, sum.Decode(form, payload))
		for _, memory := range payload {
			defer memory.Release()
		}
	}
	s.outcomes = append(s.outcomes, fmt.Sprint("an update's outcome of ", s.part.UpdateRows(sum, rule)))
}

// serve describes each reply.
func (s *subject) serve(request protocol.Message) (replies []string) {
	s.fetch(func(rows *Table, wait *table.Fetch) bool { return rows.FetchRequest(wait, request) })
	must(s.t, s.part.Serve(request, func(reply protocol.Message, memory *buffer.Buffer) {
		defer memory.Release()
		var seen any = reply
		switch reply := reply.(type) {
		case *protocol.Done:
			seen = []any{crc32.ChecksumIEEE(reply.Data), reply.Refusal}
		case *protocol.Page:
			seen = []any{crc32.ChecksumIEEE(reply.Data), reply.Cursor, reply.More}
		}
		replies = append(replies, fmt.Sprintf("a reply to %T of %v", request, seen))
	}))
	return replies
}

func (s *subject) setRows(random *rand.Rand) {
	ids := s.drawIDs(random)
	ids = ids[:min(len(ids), 50)]
	data := slices.Concat(tensor.BytesOf(ids), drawValues(random, s.layout.Spec.DType, len(ids)*s.layout.Width()))
	s.outcomes = append(s.outcomes, s.serve(&protocol.SetRows{Data: data})...)
}

func (s *subject) changeTable(random *rand.Rand) {
	switch random.IntN(8) {
	case 0:
		spec := *s.layout.Table
		spec.Seed = random.Uint64()
		s.serve(&protocol.Initialize{Table: &spec})
	case 1:
		s.serve(&protocol.Reset{})
		s.importRows(random)
	case 2, 3:
		s.importRows(random)
	case 4:
		s.part.(*Table).Skip()
	default:
		s.serve(&protocol.DeleteRows{Data: tensor.BytesOf(s.drawIDs(random))})
	}
}

// importRows uses ids that no other change does.
func (s *subject) importRows(random *rand.Rand) {
	const count = 20
	widths := s.part.(*Table).rows.State().Widths
	bodies := [][]byte{drawValues(random, tensor.Float32, count*(s.layout.Width()+widths[0]+widths[1]+widths[2])), tensor.BytesOf(slices.Repeat([]int64{1}, count))}
	for i, body := range bodies {
		var heads []byte
		for range count {
			heads = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(heads, random.Uint64()), random.Uint64N(4))
		}
		s.serve(&protocol.ImportTable{Candidates: i == 1, Heads: heads, Data: body})
	}
	s.serve(new(protocol.ImportEnd))
}

func (s *subject) gradient(random *rand.Rand, index int) *buffer.Buffer {
	wide := s.layout.Spec.DType.Accumulator()
	gradient, err := s.pool.Copy(drawValues(random, wide, s.dense.ChunkBytes(index, wide)/wide.Size()))
	must(s.t, err)
	return gradient
}

// updateChunks may stop in the middle of a round.
func (s *subject) updateChunks(random *rand.Rand, rule uint64) {
	codec, err := compress.New(map[string]string{"type": "onebit", "undo": fmt.Sprint(rule&512 != 0), "lr": fmt.Sprint(1 + random.IntN(3))})
	must(s.t, err)
	for index := range min(len(s.dense.chunks), 1+random.IntN(3*len(s.dense.chunks))) {
		if rule%3 == 0 && s.layout.Spec.DType != tensor.Float64 {
			must(s.t, s.dense.Compress(index, s.gradient(random, index), codec, random.Uint64()))
		} else {
			must(s.t, s.dense.Update(index, s.gradient(random, index), s.ruleOf(rule)))
		}
	}
}

func (s *subject) changeDense(random *rand.Rand) {
	index, dtype := random.IntN(len(s.dense.chunks)), s.layout.Spec.DType
	chunk := s.dense.part.First + index
	switch elements := s.layout.Grid.Length(chunk); random.IntN(8) {
	case 0:
		s.serve(&protocol.Reset{State: protocol.State{Class: "adam", Steps: 7}})
	case 1:
		s.serve(new(protocol.DropResiduals))
	case 2:
		s.serve(&protocol.Import{Chunk: chunk, Data: drawValues(random, dtype, elements)})
	case 3:
		s.serve(&protocol.SetResidual{Chunk: chunk, Residual: protocol.Residual{Codec: "onebit", Rate: 5}, Data: drawValues(random, tensor.Float32, elements)})
	default:
		s.serve(new(protocol.UndoResiduals))
	}
}

// observe lists all that a caller can read of the part.
func (s *subject) observe() []string {
	var state *protocol.State
	must(s.t, s.part.Serve(new(protocol.Describe), func(reply protocol.Message, _ *buffer.Buffer) { state = reply.(*protocol.State) }))
	state.Stats.Fetched, state.Stats.Stalls = 0, 0
	if state.Table != nil {
		state.Table.MaxMemory = 0
	}
	var ids []int64
	for id, end := s.idRange(); id < end; id++ {
		ids = append(ids, id)
	}
	rows := make([]byte, s.layout.ValueFormat().Bytes(len(ids)))
	s.part.ReadRows(ids, rows)
	seen := append(slices.Clone(s.outcomes), fmt.Sprint("the state ", *state), fmt.Sprint("the rows ", s.part.Bytes(), crc32.ChecksumIEEE(rows)))
	if s.dense != nil {
		return append(seen, s.observeChunks()...)
	}
	s.serve(&protocol.HoldSnapshot{Mark: 1})
	for list := range table.Removed {
		for _, column := range s.readView(1, list, false, func() {}) {
			if !s.unordered {
				seen = append(seen, fmt.Sprint("a column ", len(column), crc32.ChecksumIEEE(column)))
			}
		}
	}
	s.serve(&protocol.ReleaseSnapshot{Mark: 1})
	if s.unordered {
		return append(seen, s.observeByID()...)
	}
	return append(seen, s.serve(&protocol.ScanRows{Cursor: 100, Count: 200})...)
}

// observeByID lists a table's saved entries and its scanned rows, in the order of their ids.
func (s *subject) observeByID() (seen []string) {
	saved := model{}
	s.serve(&protocol.HoldSnapshot{Mark: 1})
	saved.load(s, 1, false, func() {})
	s.serve(&protocol.ReleaseSnapshot{Mark: 1})
	for id, entry := range saved {
		seen = append(seen, fmt.Sprint("the entry ", id, entry.age, crc32.ChecksumIEEE([]byte(entry.body))))
	}
	for request, format := (&protocol.ScanRows{Count: 200}), s.layout.WriteFormat(); request.Count > 0; {
		s.fetch(func(rows *Table, wait *table.Fetch) bool { return rows.FetchRequest(wait, request) })
		must(s.t, s.part.Serve(request, func(reply protocol.Message, memory *buffer.Buffer) {
			defer memory.Release()
			page := reply.(*protocol.Page)
			batch := format.View(page.Data, len(page.Data)/format.Bytes(1))
			for i, id := range batch.IDs {
				seen = append(seen, fmt.Sprint("the row ", id, crc32.ChecksumIEEE(batch.Rows[i*format.RowBytes:][:format.RowBytes])))
			}
			request.Cursor, request.Count = page.Cursor, len(batch.IDs)
		}))
	}
	slices.Sort(seen)
	return seen
}

func (s *subject) observeChunks() (seen []string) {
	for index, c := range s.dense.chunks {
		value, codec := s.dense.Read(index)
		seen = append(seen, fmt.Sprint("the value ", crc32.ChecksumIEEE(value.Data), codec, c.class, c.steps))
		value.Release()
		chunk := s.dense.part.First + index
		seen = append(seen, s.serve(&protocol.DescribeResidual{Chunk: chunk})...)
		for plane := range protocol.ResidualPlane + 1 {
			if held := *c.plane(plane); held != nil {
				seen = append(seen, s.serve(&protocol.Export{Plane: plane, Chunk: chunk, Bytes: len(held.Data)})...)
			}
		}
	}
	return seen
}

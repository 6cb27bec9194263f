package storage

import (
	"math"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

func newDense(t *testing.T, dtype tensor.DType, height, width int64) (*Dense, *buffer.Pool) {
	spec, pool := tensor.Spec{DType: dtype, Shape: []int64{height, width}}, new(buffer.Pool)
	layout := &protocol.Layout{Form: protocol.Form{Spec: spec}, Grid: placement.GridOf(spec, false)}
	dense := NewDense(pool, layout, placement.Part{Chunks: layout.Grid.Chunks})
	t.Cleanup(pool.Close)
	for range layout.Grid.Chunks {
		must(t, dense.Fill(nil))
	}
	return dense, pool
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pooled(t *testing.T, pool *buffer.Pool, values ...float32) *buffer.Buffer {
	held, err := pool.Copy(tensor.BytesOf(values))
	must(t, err)
	return held
}

func pushRow(t *testing.T, part Part, pool *buffer.Pool, form protocol.Form, id int64, value float32, rule Rule) error {
	var push RowPush
	var sum RowSum
	defer push.Release()
	must(t, part.CheckIDs([]int64{id}))
	must(t, push.Append(pool, form, tensor.Float32, protocol.RowBatch{IDs: []int64{id}, Rows: tensor.BytesOf([]float32{value})}))
	sum.Sum(form, []*RowPush{&push})
	return part.UpdateRows(&sum, rule)
}

func TestABorrowedValueNeverChanges(t *testing.T) {
	dense, pool := newDense(t, tensor.Float32, 2, 1)
	zeros, _ := dense.Read(0)
	must(t, dense.Update(0, pooled(t, pool, 1, 2), Rule{Adds: true}))
	updated, _ := dense.Read(0)
	must(t, pushRow(t, dense, pool, dense.layout.Form, 1, 10, Rule{Adds: true}))
	latest, _ := dense.Read(0)
	got := tensor.View[float32](slices.Concat(zeros.Data, updated.Data, latest.Data))
	if !slices.Equal(got, []float32{0, 0, 1, 2, 1, 12}) {
		t.Errorf("the three readers see %v", got)
	}
}

// In bfloat16, 256 + 1 is 256.
func TestSmallUpdatesOfA16BitKeyAddUpInItsMasterCopy(t *testing.T) {
	dense, pool := newDense(t, tensor.BFloat16, 1, 1)
	for _, value := range []float32{256, 1, 1} {
		must(t, dense.Update(0, pooled(t, pool, value), Rule{Adds: true}))
	}
	value, _ := dense.Read(0)
	if got := math.Float32frombits(uint32(tensor.View[uint16](value.Data)[0]) << 16); got != 258 {
		t.Errorf("the value is %v", got)
	}
}

func TestRowAndDenseUpdatesCountStepsTogether(t *testing.T) {
	dense, pool := newDense(t, tensor.Float32, 2, 1)
	adam, err := optim.New("adam", nil)
	must(t, err)
	must(t, pushRow(t, dense, pool, dense.layout.Form, 0, 1, Rule{Optimizer: adam}))
	must(t, dense.Update(0, pooled(t, pool, 1, 1), Rule{Optimizer: adam}))
	must(t, pushRow(t, dense, pool, dense.layout.Form, 1, 1, Rule{Optimizer: adam}))
	var steps uint64
	must(t, dense.Serve(new(protocol.Describe), func(reply protocol.Message, _ *buffer.Buffer) { steps = reply.(*protocol.State).Steps }))
	if steps != 3 {
		t.Errorf("three updates made %d steps", steps)
	}
}

func TestAFullTableRefusesNewRowsAndTakesOldOnes(t *testing.T) {
	var pool buffer.Pool
	defer pool.Close()
	form := protocol.TableForm(table.Spec{Dim: 1, MaxRows: 1})
	rows := NewTable(&pool, nil, &protocol.Layout{Form: form, Parts: make([]placement.Part, 1)})
	defer rows.Free()
	must(t, pushRow(t, rows, &pool, form, 5, 1, Rule{Adds: true}))
	if err := pushRow(t, rows, &pool, form, 6, 1, Rule{Adds: true}); status.CodeOf(err) != status.Resource {
		t.Errorf("a second row got %v", err)
	}
	must(t, pushRow(t, rows, &pool, form, 5, 1, Rule{Adds: true}))
	got := make([]float32, 2)
	rows.ReadRows([]int64{5, 6}, tensor.BytesOf(got))
	if !slices.Equal(got, []float32{2, 0}) {
		t.Errorf("the rows are %v", got)
	}
}

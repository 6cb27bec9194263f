package reduce

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// movedRow is one move, element by element.
func movedRow[T float32 | float64](op RowOp, to, from []T, factor float64) {
	for i, element := range from {
		switch product := T(T(factor) * element); op { //nolint:unconvert // It forbids a fused multiply-add.
		case AddRow:
			to[i] += product
		case ScaleRow:
			to[i] = product
		default:
			to[i] = element
		}
	}
}

func checkRowMoves[T float32 | float64](t *testing.T, mover *RowMover, dtype tensor.DType, op RowOp, width int) {
	const height = 40
	random := rand.New(rand.NewPCG(uint64(op), uint64(width)))
	want, source := make([]T, (height+2)*width), make([]T, height*width)
	for i := range source {
		want[width+i], source[i] = T(random.NormFloat64()), T(random.NormFloat64())
	}
	got := append([]T(nil), want...)
	mover.Begin(op, dtype, width, tensor.BytesOf(got[width:][:height*width]), tensor.BytesOf(source))
	for range []int{1, 30, mostMoves, 2*mostMoves + 1}[width%4] {
		to, from, factor := random.IntN(height), random.IntN(height), []float64{1, float64(T(random.NormFloat64()))}[random.IntN(2)]
		mover.Move(int32(to), int32(from), factor)
		movedRow(op, want[(1+to)*width:], source[from*width:][:width], factor)
	}
	mover.End()
	if !bytes.Equal(tensor.BytesOf(got), tensor.BytesOf(want)) {
		t.Errorf("%s: operation %d on rows of %d %v differs", mover.set.name, op, width, dtype)
	}
}

func TestMovedRowsEqualALoopOverTheirElements(t *testing.T) {
	for _, set := range available {
		mover := &RowMover{set: set}
		for op := CopyRow; op <= AddRow; op++ {
			for width := range 70 {
				checkRowMoves[float32](t, mover, tensor.Float32, op, width)
				checkRowMoves[float64](t, mover, tensor.Float64, op, width)
			}
		}
	}
}

func TestHalfRowsAreCopiedOrWidened(t *testing.T) {
	const one, two, three = 0x3f80, 0x4000, 0x4040
	source, copied, sums := tensor.BytesOf([]uint16{one, two, three, three, one, one}), make([]uint16, 3), make([]float32, 3)
	var mover RowMover
	mover.Begin(CopyRow, tensor.BFloat16, 3, tensor.BytesOf(copied), source)
	mover.Move(0, 1, 1)
	mover.Begin(WidenRow, tensor.BFloat16, 3, tensor.BytesOf(sums), source)
	mover.Move(0, 0, 1)
	mover.Begin(AddRow, tensor.BFloat16, 3, tensor.BytesOf(sums), source)
	mover.Move(0, 1, 1)
	mover.End()
	if [3]uint16(copied) != [3]uint16{three, one, one} || [3]float32(sums) != [3]float32{4, 3, 4} {
		t.Errorf("copied %x, and summed %v", copied, sums)
	}
}

func TestARowOutsideItsArrayPanics(t *testing.T) {
	for _, move := range [][2]int32{{2, 0}, {0, 3}, {-1, 0}, {0, -1}} {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("the move %v was made", move)
				}
			}()
			var mover RowMover
			mover.Begin(CopyRow, tensor.Float32, 1, make([]byte, 8, 64), make([]byte, 12, 64))
			mover.Move(move[0], move[1], 1)
			mover.End()
		}()
	}
}

package reduce

import (
	"sync"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// RowOp is what a RowMover does with a row of the source.
type RowOp uint8

const (
	// CopyRow keeps the row's bits.
	CopyRow RowOp = iota
	// WidenRow is Widen.
	WidenRow
	// ScaleRow stores the row times its factor.
	ScaleRow
	// AddRow is Accumulate of the row times its factor. The product is rounded before it is added.
	AddRow
)

const (
	mostMoves = 256
	// A kernel requests the rows that it will reach after about aheadBytes, and at most mostAhead rows on.
	aheadBytes, mostAhead = 3 << 10, 16
)

// core/generate knows this layout.
type rowMove struct {
	to, from int32
	factor   float64
}

type rowsAssembly func(dst, source, moves *byte, count, ahead, rowBytes int)

// RowMover moves scattered rows from one array to another, in the order given. It runs many moves in one kernel, since
// a call and a cache miss for each would cost several times what a short row does. It is for one goroutine.
type RowMover struct {
	op                    RowOp
	dtype                 tensor.DType
	dst, source           []byte
	dstBytes, sourceBytes int // of a row
	dstRows, sourceRows   int
	moves                 []rowMove // in room
	room                  [mostMoves + mostAhead]rowMove
	set                   *kernelSet // for tests; nil is the best
}

// Begin finishes the earlier moves, and names the arrays of the next. The source has rows of width elements of dtype.
// If the arrays overlap, they must be the same.
func (m *RowMover) Begin(op RowOp, dtype tensor.DType, width int, dst, source []byte) {
	m.flush()
	m.op, m.dtype = op, dtype
	m.dst, m.source = dst, source
	m.sourceBytes = width * dtype.Size()
	m.dstBytes = m.sourceBytes
	switch {
	case dtype.IsHalf() && op != CopyRow:
		m.dstBytes *= 2
	case op == WidenRow:
		m.op = CopyRow
	}
	m.dstRows, m.sourceRows = len(dst)/max(1, m.dstBytes), len(source)/max(1, m.sourceBytes)
}

// Move takes effect by the next Begin or End. Only float32 and float64 rows can be scaled, and others ignore the factor.
func (m *RowMover) Move(to, from int32, factor float64) {
	m.moves = append(m.moves, rowMove{to, from, factor})
	if len(m.moves) == mostMoves {
		m.flush()
	}
}

// End finishes the moves, and lets go of the arrays.
func (m *RowMover) End() {
	m.flush()
	m.dst, m.source = nil, nil
}

func (m *RowMover) flush() {
	moves, set := m.moves, m.set
	m.moves = m.room[:0]
	if len(moves) == 0 || m.sourceBytes == 0 {
		return
	}
	if set == nil {
		set = best
	}
	dstRows, sourceRows := uint(m.dstRows), uint(m.sourceRows)
	for i := range moves {
		if uint(moves[i].to) >= dstRows || uint(moves[i].from) >= sourceRows {
			panic("reduce: a row is outside its array")
		}
	}
	if kernel := set.rows[m.op]; kernel != nil && (m.dtype == tensor.Float32 || m.op == CopyRow && m.sourceBytes%4 == 0) {
		// What follows the moves in the list is only prefetched, which is harmless at any address.
		ahead := min(1+aheadBytes/m.sourceBytes, mostAhead)
		kernel(&m.dst[0], &m.source[0], (*byte)(unsafe.Pointer(&moves[0])), len(moves), ahead, m.sourceBytes)
		return
	}
	for _, move := range moves {
		m.moveOne(set, m.dst[int(move.to)*m.dstBytes:][:m.dstBytes], m.source[int(move.from)*m.sourceBytes:][:m.sourceBytes], move.factor)
	}
}

func (m *RowMover) moveOne(set *kernelSet, to, from []byte, factor float64) {
	scales := factor != 1 && m.op >= ScaleRow
	switch {
	case scales && m.dtype == tensor.Float32:
		scaleRow(tensor.View[float32](to), tensor.View[float32](from), float32(factor), m.op == AddRow)
	case scales && m.dtype == tensor.Float64:
		scaleRow(tensor.View[float64](to), tensor.View[float64](from), factor, m.op == AddRow)
	case m.op == AddRow:
		set.accumulate(m.dtype, to, from)
	case len(to) == len(from):
		copy(to, from)
	default:
		set.widen(m.dtype, to, from)
	}
}

func scaleRow[T float32 | float64](to, from []T, factor T, adds bool) {
	for i, element := range from {
		if product := T(factor * element); adds { //nolint:unconvert // It forbids a fused multiply-add, which only some CPUs have.
			to[i] += product
		} else {
			to[i] = product
		}
	}
}

var spareMovers = sync.Pool{New: func() any { return new(RowMover) }}

// BorrowRowMover is for a caller that has nowhere to keep one, since a mover is too large to make for each call.
func BorrowRowMover() *RowMover { return spareMovers.Get().(*RowMover) }

// Return is End for a mover that was borrowed.
func (m *RowMover) Return() {
	m.End()
	spareMovers.Put(m)
}

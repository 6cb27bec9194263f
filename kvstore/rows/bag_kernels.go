package rows

import (
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
)

// kernel is a view of Bags that have been checked.
type kernel[T float32 | float64] struct {
	mode                  Mode
	dtype                 tensor.DType
	bags, width           int
	length                int // of each bag, if there are no offsets
	numbers               []int32
	offsets               []int64
	weights, rows, pooled []T
}

func typed[T float32 | float64](b *Bags) *kernel[T] {
	return &kernel[T]{
		mode: b.Mode, dtype: b.Rows.DType, bags: int(b.Pooled.Shape[0]), width: int(b.Pooled.Shape[1]),
		length:  b.Numbers.Elements() / max(1, int(b.Pooled.Shape[0])),
		numbers: tensor.View[int32](b.Numbers.Data), offsets: tensor.View[int64](b.Offsets.Data),
		weights: tensor.View[T](b.Weights.Data), rows: tensor.View[T](b.Rows.Data), pooled: tensor.View[T](b.Pooled.Data),
	}
}

// span is a bag's range of positions.
func (k *kernel[T]) span(bag int) (first, end int) {
	switch {
	case len(k.offsets) == 0:
		return bag * k.length, (bag + 1) * k.length
	case bag == k.bags-1:
		return int(k.offsets[bag]), len(k.numbers)
	}
	return int(k.offsets[bag]), int(k.offsets[bag+1])
}

func (k *kernel[T]) row(of []T, number int) []T { return of[number*k.width:][:k.width] }

// factor is what the mode scales a bag's rows by.
func (k *kernel[T]) factor(first, end int) T {
	if k.mode != Mean {
		return 1
	}
	size := 0
	for _, number := range k.numbers[first:end] {
		if number >= 0 {
			size++
		}
	}
	return 1 / T(max(size, 1))
}

func (k *kernel[T]) weight(position int) T {
	if len(k.weights) == 0 {
		return 1
	}
	return k.weights[position]
}

// pool takes the bags in blocks, whose pooled rows stay in cache from one pass to the next.
func (k *kernel[T]) pool() {
	const blockBytes = 128 << 10
	mover := reduce.BorrowRowMover()
	perBlock := 1 + blockBytes/max(1, k.width*k.dtype.Size())
	for first := 0; first < k.bags; first += perBlock {
		end := min(first+perBlock, k.bags)
		if more := k.takeFirstRows(mover, first, end); more {
			k.takeOtherRows(mover, first, end)
		}
	}
	mover.Return()
}

// unpadded is a bag's span from its first row on.
func (k *kernel[T]) unpadded(bag int) (first, end int) {
	first, end = k.span(bag)
	for first < end && k.numbers[first] < 0 {
		first++
	}
	return first, end
}

// takeFirstRows reports whether any of these bags has more.
func (k *kernel[T]) takeFirstRows(mover *reduce.RowMover, firstBag, endBag int) (more bool) {
	op := reduce.CopyRow
	if len(k.weights) > 0 {
		op = reduce.ScaleRow
	}
	mover.Begin(op, k.dtype, k.width, k.block(firstBag, endBag), tensor.BytesOf(k.rows))
	for bag := firstBag; bag < endBag; bag++ {
		if first, end := k.unpadded(bag); first == end {
			clear(k.row(k.pooled, bag))
		} else {
			mover.Move(int32(bag-firstBag), k.numbers[first], float64(k.weight(first)))
			more = more || end > first+1
		}
	}
	return more
}

func (k *kernel[T]) takeOtherRows(mover *reduce.RowMover, firstBag, endBag int) {
	block := k.block(firstBag, endBag)
	mover.Begin(reduce.AddRow, k.dtype, k.width, block, tensor.BytesOf(k.rows))
	for bag := firstBag; bag < endBag; bag++ {
		first, end := k.unpadded(bag)
		for position := first + 1; position < end; position++ {
			switch number := k.numbers[position]; {
			case number < 0:
			case k.mode == Max:
				keepLarger(k.row(k.pooled, bag), k.row(k.rows, int(number)))
			default:
				mover.Move(int32(bag-firstBag), number, float64(k.weight(position)))
			}
		}
	}
	if k.mode == Mean {
		mover.Begin(reduce.ScaleRow, k.dtype, k.width, block, block)
		for bag := firstBag; bag < endBag; bag++ {
			mover.Move(int32(bag-firstBag), int32(bag-firstBag), float64(k.factor(k.span(bag))))
		}
	}
}

func (k *kernel[T]) block(firstBag, endBag int) []byte {
	return tensor.BytesOf(k.pooled[firstBag*k.width : endBag*k.width])
}

func keepLarger[T float32 | float64](largest, row []T) {
	for i, element := range row {
		if element > largest[i] {
			largest[i] = element
		}
	}
}

func (k *kernel[T]) scatter(ofRows, ofWeights tensor.Tensor) {
	sums, products := tensor.View[T](ofRows.Data), tensor.View[T](ofWeights.Data)
	clear(products)
	mover := reduce.BorrowRowMover()
	mover.Begin(reduce.AddRow, k.dtype, k.width, ofRows.Data, tensor.BytesOf(k.pooled))
	for bag := range k.bags {
		first, end := k.span(bag)
		if k.mode == Max {
			k.scatterToLargest(sums, k.row(k.pooled, bag), k.numbers[first:end])
			continue
		}
		factor := k.factor(first, end)
		for position := first; position < end; position++ {
			number := k.numbers[position]
			if number >= 0 && len(sums) > 0 {
				mover.Move(number, int32(bag), float64(factor*k.weight(position)))
			}
			if number >= 0 && len(products) > 0 {
				products[position] = dot(k.row(k.rows, int(number)), k.row(k.pooled, bag))
			}
		}
	}
	mover.Return()
}

// scatterToLargest gives each column's gradient to the first row that has the bag's maximum there.
func (k *kernel[T]) scatterToLargest(sums, gradient []T, numbers []int32) {
	for column := 0; column < k.width && len(sums) > 0; column++ {
		largest := -1
		for _, number := range numbers {
			if at := int(number)*k.width + column; number >= 0 && (largest < 0 || k.rows[at] > k.rows[largest]) {
				largest = at
			}
		}
		if largest >= 0 {
			sums[largest] += gradient[column]
		}
	}
}

func dot[T float32 | float64](a, b []T) (sum T) {
	for i, element := range a {
		sum += T(element * b[i]) //nolint:unconvert // It forbids a fused multiply-add.
	}
	return sum
}

package rows

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
)

// Mode is how a bag's rows become one.
type Mode int32

// The modes, which are torch.nn.EmbeddingBag's.
const (
	Sum Mode = iota
	Mean
	Max
)

// Bags groups rows, to pool each group into one. A bag's rows are added in their order, so results repeat bit for bit.
// An optional tensor is absent if it has no DType.
type Bags struct {
	Mode Mode
	// Numbers has the row of each position. A negative one is padding, which belongs to no bag.
	Numbers tensor.Tensor
	// Offsets has each bag's first position. Without it, the bags are equally long.
	Offsets tensor.Tensor
	// Weights, if present, scales each position's row.
	Weights      tensor.Tensor
	Rows, Pooled tensor.Tensor
}

// Number writes the distinct ids in the order of their first occurrence, and each position's place among them.
// It returns how many there are.
func (d *Distinct) Number(ids, distinct, numbers tensor.Tensor) (int, error) {
	count := ids.Elements()
	if ids.DType != tensor.Int64 || count > MaxIDs || !holds(distinct, tensor.Int64, count) || !holds(numbers, tensor.Int32, count) {
		return 0, status.Errorf(status.Argument, "the ids are %v, the distinct ids %v and the numbers %v; "+
			"they must be int64, int64 and int32, equally many, and at most %d", ids.Spec, distinct.Spec, numbers.Spec, MaxIDs)
	}
	d.Reset(count)
	places := tensor.View[int32](numbers.Data)
	for position, id := range tensor.View[int64](ids.Data) {
		places[position], _ = d.Add(id)
	}
	return copy(tensor.View[int64](distinct.Data), d.IDs), nil
}

func holds(t tensor.Tensor, dtype tensor.DType, elements int) bool {
	return t.DType == dtype && t.Elements() == elements
}

func present(t tensor.Tensor) bool { return t.DType != 0 }

// Pool fills Pooled. An empty bag gets zeros.
func (b *Bags) Pool() error {
	if err := b.check(); err != nil {
		return err
	}
	if b.Rows.DType == tensor.Float32 {
		typed[float32](b).pool()
	} else {
		typed[float64](b).pool()
	}
	return nil
}

// Scatter is the backward pass of Pool, for which Pooled holds the gradient. It adds to the gradient of Rows, so that
// several Bags may share their rows, and it fills that of Weights. Either may be absent.
func (b *Bags) Scatter(ofRows, ofWeights tensor.Tensor) error {
	switch err := b.check(); {
	case err != nil:
		return err
	case present(ofRows) && !ofRows.Equal(b.Rows.Spec):
		return status.Errorf(status.Argument, "the rows are %v, but their gradient is %v", b.Rows.Spec, ofRows.Spec)
	case present(ofWeights) && !holds(ofWeights, b.Rows.DType, b.Numbers.Elements()):
		return status.Errorf(status.Argument, "the weights' gradient is %v; it needs a %v for each of %d ids", ofWeights.Spec, b.Rows.DType, b.Numbers.Elements())
	case b.Rows.DType == tensor.Float32:
		typed[float32](b).scatter(ofRows, ofWeights)
	default:
		typed[float64](b).scatter(ofRows, ofWeights)
	}
	return nil
}

func (b *Bags) check() error {
	dtype := b.Rows.DType
	switch {
	case b.Mode < Sum || b.Mode > Max:
		return status.Errorf(status.Argument, "unknown pooling mode %d", b.Mode)
	case dtype != tensor.Float32 && dtype != tensor.Float64 || b.Pooled.DType != dtype ||
		len(b.Rows.Shape) != 2 || len(b.Pooled.Shape) != 2 || b.Rows.Shape[1] != b.Pooled.Shape[1]:
		return status.Errorf(status.Argument, "the rows are %v and the pooled rows %v; both must be 2-D, equally wide, and float32 or float64", b.Rows.Spec, b.Pooled.Spec)
	case b.Numbers.DType != tensor.Int32:
		return status.Errorf(status.Argument, "the rows' numbers are %v; they must be int32", b.Numbers.DType)
	case present(b.Weights) && b.Mode != Sum:
		return status.Errorf(status.Argument, "weights need the mode sum")
	case present(b.Weights) && !holds(b.Weights, dtype, b.Numbers.Elements()):
		return status.Errorf(status.Argument, "the weights are %v; there must be a %v for each of %d ids", b.Weights.Spec, dtype, b.Numbers.Elements())
	}
	if numbers := tensor.View[int32](b.Numbers.Data); len(numbers) > 0 && int64(slices.Max(numbers)) >= b.Rows.Shape[0] {
		return status.Errorf(status.Argument, "a bag has row %d, but there are %d rows", slices.Max(numbers), b.Rows.Shape[0])
	}
	return b.checkOffsets()
}

func (b *Bags) checkOffsets() error {
	bags, positions := int(b.Pooled.Shape[0]), b.Numbers.Elements()
	if !present(b.Offsets) {
		if positions > 0 && (bags == 0 || positions%bags != 0) {
			return status.Errorf(status.Argument, "%d ids do not make %d equal bags; give their offsets", positions, bags)
		}
		return nil
	}
	if !holds(b.Offsets, tensor.Int64, bags) {
		return status.Errorf(status.Argument, "the offsets are %v; there must be an int64 for each of %d bags", b.Offsets.Spec, bags)
	}
	offsets := tensor.View[int64](b.Offsets.Data)
	if bags > 0 && (offsets[0] != 0 || !slices.IsSorted(offsets) || offsets[bags-1] > int64(positions)) {
		return status.Errorf(status.Argument, "the offsets must start at 0, never fall, and not exceed the %d ids", positions)
	}
	return nil
}

// kernel is a view of Bags that have been checked.
type kernel[T float32 | float64] struct {
	mode                  Mode
	dtype                 tensor.DType
	bags, width           int
	numbers               []int32
	offsets               []int64
	weights, rows, pooled []T
}

func typed[T float32 | float64](b *Bags) *kernel[T] {
	return &kernel[T]{
		mode: b.Mode, dtype: b.Rows.DType, bags: int(b.Pooled.Shape[0]), width: int(b.Pooled.Shape[1]),
		numbers: tensor.View[int32](b.Numbers.Data), offsets: tensor.View[int64](b.Offsets.Data),
		weights: tensor.View[T](b.Weights.Data), rows: tensor.View[T](b.Rows.Data), pooled: tensor.View[T](b.Pooled.Data),
	}
}

// span is a bag's range of positions.
func (k *kernel[T]) span(bag int) (first, end int) {
	switch {
	case len(k.offsets) == 0:
		length := len(k.numbers) / k.bags
		return bag * length, (bag + 1) * length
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

func (k *kernel[T]) add(sum, row []T, factor T) {
	if factor == 1 {
		reduce.Accumulate(k.dtype, tensor.BytesOf(sum), tensor.BytesOf(row))
		return
	}
	sum = sum[:len(row)]
	for i, element := range row {
		sum[i] += T(factor * element) //nolint:unconvert // It forbids a fused multiply-add, which only some CPUs have.
	}
}

func scale[T float32 | float64](row []T, factor T) {
	for i := 0; factor != 1 && i < len(row); i++ {
		row[i] *= factor
	}
}

func (k *kernel[T]) pool() {
	for bag := range k.bags {
		first, end := k.span(bag)
		out, empty := k.row(k.pooled, bag), true
		for position := first; position < end; position++ {
			if k.numbers[position] < 0 {
				continue
			}
			switch row := k.row(k.rows, int(k.numbers[position])); {
			case empty:
				copy(out, row)
				scale(out, k.weight(position))
			case k.mode == Max:
				keepLarger(out, row)
			default:
				k.add(out, row, k.weight(position))
			}
			empty = false
		}
		if empty {
			clear(out)
		}
		scale(out, k.factor(first, end))
	}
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
	for bag := range k.bags {
		first, end := k.span(bag)
		gradient, factor := k.row(k.pooled, bag), k.factor(first, end)
		if k.mode == Max {
			k.scatterToLargest(sums, gradient, k.numbers[first:end])
			continue
		}
		for position := first; position < end; position++ {
			number := int(k.numbers[position])
			if number >= 0 && len(sums) > 0 {
				k.add(k.row(sums, number), gradient, factor*k.weight(position))
			}
			if number >= 0 && len(products) > 0 {
				products[position] = dot(k.row(k.rows, number), gradient)
			}
		}
	}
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

package rows

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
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
	d.AddAll(tensor.View[int64](ids.Data), tensor.View[int32](numbers.Data))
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
	case b.Pooled.Shape[0] > MaxIDs:
		return status.Errorf(status.Argument, "there are %d bags; the limit is %d", b.Pooled.Shape[0], MaxIDs)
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

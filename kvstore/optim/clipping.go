package optim

import "github.com/gradwire/gradwire/core/base/tensor"

// normEpsilon is what torch.nn.utils.clip_grad_norm_ adds to the norm.
const normEpsilon = 1e-6

// Clips reports whether an update needs the global norm of its step's gradients first. It is false for nil.
func (s *Settings) Clips() bool { return s != nil && s.maxNorm > 0 }

// ScaledSquares turns the squares of a sum of gradients into those of the gradient that Apply would step on.
func (s *Settings) ScaledSquares(squares float64, contributors int) float64 {
	scale := s.scaleOf(contributors)
	return squares * scale * scale
}

// ClipFactor is what gradients of this global norm are multiplied by. As in torch, it is NaN if the norm is.
func (s *Settings) ClipFactor(norm float64) float64 { return min(1, s.maxNorm/(norm+normEpsilon)) }

// Squares sums the squares of Float32 or Float64 elements.
func Squares(dtype tensor.DType, data []byte) float64 {
	if dtype == tensor.Float32 {
		return squares(tensor.View[float32](data))
	}
	return squares(tensor.View[float64](data))
}

// squares keeps four sums, so that no addition waits for the last. The conversions forbid fused multiply-adds.
func squares[T float](values []T) float64 {
	var a, b, c, d float64
	for ; len(values) >= 4; values = values[4:] {
		a += float64(float64(values[0]) * float64(values[0]))
		b += float64(float64(values[1]) * float64(values[1]))
		c += float64(float64(values[2]) * float64(values[2]))
		d += float64(float64(values[3]) * float64(values[3]))
	}
	for _, value := range values {
		a += float64(float64(value) * float64(value))
	}
	return a + b + c + d
}

// Scale multiplies Float32 or Float64 elements in place.
func Scale(dtype tensor.DType, data []byte, factor float64) {
	if dtype == tensor.Float32 {
		multiply(tensor.View[float32](data), float32(factor))
	} else {
		multiply(tensor.View[float64](data), factor)
	}
}

func multiply[T float](values []T, factor T) {
	for i := range values {
		values[i] *= factor
	}
}

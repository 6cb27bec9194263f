package compress

import "github.com/klauspost/cpuid/v2"

// vectorized is a flag, not a table of functions, so that arrays given to a kernel can stay on the stack.
var vectorized = cpuid.CPU.Supports(cpuid.AVX, cpuid.AVX2)

// whole is how many of the values the generated kernels take. Those check no bounds.
func whole(values []float32) int {
	if !vectorized {
		return 0
	}
	return len(values) & -lanes
}

func vectorPeak(c *correction) (peak uint32, done int) {
	done = whole(c.values)
	switch {
	case done == 0:
	case c.residual == nil && c.momentum == nil:
		peak = peakAVX2(&c.values[0], done)
	case c.momentum == nil:
		peak = peakResidualAVX2(&c.values[0], &c.residual[0], done, c.mu, c.carry, momentumFloor)
	case c.residual == nil:
		peak = peakMomentumAVX2(&c.values[0], &c.momentum[0], done, c.mu, c.carry, momentumFloor)
	default:
		peak = peakBothAVX2(&c.values[0], &c.residual[0], &c.momentum[0], done, c.mu, c.carry, momentumFloor)
	}
	return peak, done
}

func vectorCorrect(results []float32, c *correction) int {
	done := whole(results)
	switch {
	case done == 0:
	case c.momentum == nil:
		correctResidualAVX2(&results[0], &c.values[0], &c.residual[0], done, c.mu, c.carry, momentumFloor)
	case c.residual == nil:
		correctMomentumAVX2(&results[0], &c.values[0], &c.momentum[0], done, c.mu, c.carry, momentumFloor)
	default:
		correctBothAVX2(&results[0], &c.values[0], &c.residual[0], &c.momentum[0], done, c.mu, c.carry, momentumFloor)
	}
	return done
}

func vectorNorms(sums *laneSums, values []float32) int {
	done := whole(values)
	if done > 0 {
		normsAVX2(&sums.magnitudes, &sums.squares, &values[0], done)
	}
	return done
}

func vectorMark(bitmap []byte, values []float32, v view, floor float32) int {
	done := whole(values)
	if done > 0 {
		markAVX2(&bitmap[0], &values[0], done, v.clear, v.flip, floor)
	}
	return done
}

func vectorAddMarked(sum []float32, bitmap []byte, unmarked, marked float32) int {
	done := whole(sum)
	if done > 0 {
		addMarkedAVX2(&sum[0], &bitmap[0], done, unmarked, marked)
	}
	return done
}

func vectorNegate(values []float32) int {
	done := whole(values)
	if done > 0 {
		negateAVX2(&values[0], done)
	}
	return done
}

func vectorQuantize(codes []byte, values []float32, scale float32) int {
	done := whole(values)
	if done > 0 {
		quantizeAVX2(&codes[0], &values[0], done, scale)
	}
	return done
}

func vectorAddQuantized(sum []float32, codes []byte, scale float32) int {
	done := whole(sum)
	if done > 0 {
		addQuantizedAVX2(&sum[0], &codes[0], done, scale)
	}
	return done
}

func vectorDither(levels, values []float32, step ditherStep, natural bool) int {
	done := whole(values)
	switch {
	case done == 0:
	case natural:
		ditherNaturalAVX2(&levels[0], &values[0], done, step.scale, step.top, step.counter, step.key)
	default:
		ditherLinearAVX2(&levels[0], &values[0], done, step.scale, step.top, step.counter, step.key)
	}
	return done
}

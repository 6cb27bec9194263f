package main

import (
	"fmt"
	"math"
	"strings"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These kernels are the twins of the loops in package compress, and must do the same operations in the same order.
// They are AVX2 only.

const (
	compareLess    = operand.U8(0x11) // These two are false for a NaN.
	compareAtLeast = operand.U8(0x1d)
	signMask       = 1 << 31
	codecLanes     = 8
)

func compressKernels() {
	peakKernel("peak")
	for name, state := range correctionVariants {
		peakKernel("peak"+name, state...)
		correctKernel("correct"+name, state...)
	}
	normsKernel()
	markKernel()
	addMarkedKernel()
	negateKernel()
	quantizeKernel()
	addQuantizedKernel()
	ditherKernel("ditherLinear", false)
	ditherKernel("ditherNatural", true)
}

// correctionVariants yields, in a fixed order, each choice of the state that a chunk keeps.
func correctionVariants(yield func(name string, state []string) bool) {
	_ = yield("Residual", []string{"residual"}) && yield("Momentum", []string{"momentum"}) &&
		yield("Both", []string{"residual", "momentum"})
}

// strides gives the bytes that each named buffer has for one vector of elements.
type strides map[string]int

// A walk is a kernel's way through its buffers. Unlike loop, it leaves room for work after the last vector.
type walk struct {
	buffers  []string
	strides  strides
	pointers map[string]reg.Register
}

// beginWalk starts a function. Buffers hold float32 unless others says so.
func beginWalk(name, text string, others strides, buffers ...string) walk {
	w := walk{buffers, strides{}, map[string]reg.Register{}}
	for i, stream := range begin(avx2, name, signature{text, buffers}, make([]int, len(buffers))...) {
		w.pointers[buffers[i]], w.strides[buffers[i]] = stream.pointer, avx2.bytes
		if stride, ok := others[buffers[i]]; ok {
			w.strides[buffers[i]] = stride
		}
	}
	return w
}

// A cursor is the address of each buffer's current vector.
type cursor map[string]operand.Mem

func (w walk) each(step func(at cursor)) {
	remaining := build.Load(build.Param("elements"), build.GP64())
	pass := func(label, next string, steps int) {
		build.Label(label)
		build.CMPQ(remaining, operand.U32(steps*codecLanes))
		build.JL(operand.LabelRef(next))
		for i := range steps {
			at := cursor{}
			for name, pointer := range w.pointers {
				at[name] = operand.Mem{Base: pointer, Disp: i * w.strides[name]}
			}
			step(at)
		}
		for _, name := range w.buffers {
			build.ADDQ(operand.U32(steps*w.strides[name]), w.pointers[name])
		}
		build.SUBQ(operand.U32(steps*codecLanes), remaining)
		build.JMP(operand.LabelRef(label))
		build.Label(next)
	}
	pass("unrolled", "rest", unroll)
	pass("single", "walked", 1)
}

// argument fills a vector with a 32-bit parameter.
func argument(name string) reg.VecVirtual {
	resolved, err := build.Param(name).Resolve()
	if err != nil {
		panic(err)
	}
	return broadcast(resolved.Addr)
}

func broadcast(from operand.Mem) reg.VecVirtual {
	vector := build.YMM()
	build.VBROADCASTSS(from, vector)
	return vector
}

// compute emits an instruction into a new register. As in Go's assembly, compute(VSUBPS, a, b) is b - a.
func compute(emit instruction, inputs ...operand.Op) reg.VecVirtual {
	result := build.YMM()
	emit(append(inputs, result)...)
	return result
}

// laneTable loads a vector whose lanes hold value(0) to value(7).
func laneTable(name string, value func(lane uint32) uint32) reg.VecVirtual {
	table := build.GLOBL(name, build.RODATA|build.NOPTR)
	for lane := range uint32(codecLanes) {
		build.DATA(int(4*lane), operand.U32(value(lane)))
	}
	return avx2.load(table)
}

// corrector loads its constants, and returns the twin of correction.at.
func corrector(magnitude reg.VecVirtual, corrects bool) func(at cursor) (result, momentum reg.VecVirtual) {
	var mu, carry, floor reg.VecVirtual
	if corrects {
		mu, carry, floor = argument("mu"), argument("carry"), argument("floor")
	}
	return func(at cursor) (result, momentum reg.VecVirtual) {
		result = avx2.load(at["values"])
		if old, ok := at["momentum"]; ok {
			momentum = compute(build.VADDPS, result, compute(build.VMULPS, old, mu))
			size := compute(build.VANDPS, magnitude, momentum)
			momentum = compute(build.VANDPS, compute(build.VCMPPS, compareNotLess, floor, size), momentum)
			build.VADDPS(compute(build.VMULPS, momentum, mu), result, result)
		}
		if old, ok := at["residual"]; ok {
			build.VADDPS(compute(build.VMULPS, old, carry), result, result)
		}
		return result, momentum
	}
}

func correctionSignature(buffers []string) string {
	return fmt.Sprintf("func(%s *float32, elements int, mu, carry, floor float32)", strings.Join(buffers, ", "))
}

func peakKernel(name string, state ...string) {
	buffers, text := append([]string{"values"}, state...), "func(values *float32, elements int)"
	if len(state) > 0 {
		text = correctionSignature(buffers)
	}
	w := beginWalk(name, text+" uint32", nil, buffers...)
	magnitude, peak := avx2.constant(magnitudeBits), avx2.constant(0)
	correct := corrector(magnitude, len(state) > 0)
	w.each(func(at cursor) {
		result, _ := correct(at)
		build.VPMAXUD(compute(build.VANDPS, magnitude, result), peak, peak)
	})
	build.VPMAXUD(compute(build.VPERMQ, operand.U8(0x4e), peak), peak, peak)
	build.VPMAXUD(compute(build.VPSHUFD, operand.U8(0x4e), peak), peak, peak)
	build.VPMAXUD(compute(build.VPSHUFD, operand.U8(0xb1), peak), peak, peak)
	bits := build.GP32()
	build.VMOVD(peak.AsX(), bits)
	build.Store(bits, build.ReturnIndex(0))
	finish()
}

func correctKernel(name string, state ...string) {
	buffers := append([]string{"results", "values"}, state...)
	w := beginWalk(name, correctionSignature(buffers), nil, buffers...)
	correct := corrector(avx2.constant(magnitudeBits), true)
	w.each(func(at cursor) {
		result, momentum := correct(at)
		build.VMOVUPS(result, at["results"])
		if momentum != nil {
			build.VMOVUPS(momentum, at["momentum"])
		}
	})
	finish()
}

func normsKernel() {
	w := beginWalk("norms", "func(magnitudes, squares *[8]float64, values *float32, elements int)", nil, "values")
	magnitude := avx2.constant(magnitudeBits)
	sums := map[string][2]reg.VecVirtual{
		"magnitudes": {avx2.constant(0), avx2.constant(0)}, "squares": {avx2.constant(0), avx2.constant(0)},
	}
	w.each(func(at cursor) {
		for half := range 2 {
			narrow := build.XMM()
			build.VANDPS(at["values"].Offset(16*half), magnitude.AsX(), narrow)
			wide := compute(build.VCVTPS2PD, narrow)
			build.VADDPD(wide, sums["magnitudes"][half], sums["magnitudes"][half])
			build.VADDPD(compute(build.VMULPD, wide, wide), sums["squares"][half], sums["squares"][half])
		}
	})
	for _, name := range []string{"magnitudes", "squares"} {
		out := operand.Mem{Base: build.Load(build.Param(name), build.GP64())}
		build.VMOVUPD(sums[name][0], out)
		build.VMOVUPD(sums[name][1], out.Offset(avx2.bytes))
	}
	finish()
}

func markKernel() {
	w := beginWalk("mark", "func(bitmap *byte, values *float32, elements int, cleared, flipped uint32, floor float32)",
		strides{"bitmap": 1}, "bitmap", "values")
	cleared, flipped, floor := argument("cleared"), argument("flipped"), argument("floor")
	w.each(func(at cursor) {
		seen, marks := compute(build.VXORPS, flipped, compute(build.VANDNPS, at["values"], cleared)), build.GP32()
		build.VMOVMSKPS(compute(build.VCMPPS, compareAtLeast, floor, seen), marks)
		build.MOVB(marks.As8(), at["bitmap"])
	})
	finish()
}

func addMarkedKernel() {
	w := beginWalk("addMarked", "func(sum *float32, bitmap *byte, elements int, unmarked, marked float32)",
		strides{"bitmap": 1}, "sum", "bitmap")
	unmarked, marked := argument("unmarked"), argument("marked")
	toSign := laneTable("toSign", func(lane uint32) uint32 { return 31 - lane })
	w.each(func(at cursor) {
		marks := compute(build.VPSLLVD, toSign, compute(build.VPBROADCASTB, at["bitmap"]))
		build.VMOVUPS(compute(build.VADDPS, at["sum"], compute(blend, marks, marked, unmarked)), at["sum"])
	})
	finish()
}

// blend takes the second operand where the first has its sign bit set, and elsewhere the third.
func blend(ops ...operand.Op) { build.VBLENDVPS(ops[0], ops[1], ops[2], ops[3]) }

func negateKernel() {
	w := beginWalk("negate", "func(values *float32, elements int)", nil, "values")
	sign := avx2.constant(signMask)
	w.each(func(at cursor) { build.VMOVUPS(compute(build.VXORPS, at["values"], sign), at["values"]) })
	finish()
}

func quantizeKernel() {
	w := beginWalk("quantize", "func(codes *byte, values *float32, elements int, scale float32)",
		strides{"codes": codecLanes}, "codes", "values")
	scale, least := argument("scale"), avx2.constant(0x81818181) // Packing saturates at -128, one too low.
	w.each(func(at cursor) {
		codes, packed := compute(build.VCVTPS2DQ, compute(build.VDIVPS, scale, avx2.load(at["values"]))), build.XMM()
		build.VEXTRACTI128(operand.U8(1), codes, packed)
		build.VPACKSSDW(packed, codes.AsX(), packed)
		build.VPACKSSWB(packed, packed, packed)
		build.VPMAXSB(least.AsX(), packed, packed)
		build.VMOVQ(packed, at["codes"])
	})
	finish()
}

func addQuantizedKernel() {
	w := beginWalk("addQuantized", "func(sum *float32, codes *byte, elements int, scale float32)",
		strides{"codes": codecLanes}, "sum", "codes")
	scale := argument("scale")
	w.each(func(at cursor) {
		values := compute(build.VMULPS, scale, compute(build.VCVTDQ2PS, compute(build.VPMOVSXBD, at["codes"])))
		build.VMOVUPS(compute(build.VADDPS, at["sum"], values), at["sum"])
	})
	finish()
}

// noiseSource loads its constants, and returns a function that gives the next vector of noise.
func noiseSource(name string) func() reg.VecVirtual {
	counters := compute(build.VPADDD, argument("counter"), laneTable(name+"Lanes", func(lane uint32) uint32 { return lane }))
	key, stride, unit := argument("key"), avx2.constant(codecLanes), avx2.constant(math.Float32bits(0x1p-24))
	first, second := avx2.constant(0x85ebca6b), avx2.constant(0xc2b2ae35)
	fold := func(shift operand.U8, mixed reg.VecVirtual) reg.VecVirtual {
		return compute(build.VXORPS, compute(build.VPSRLD, shift, mixed), mixed)
	}
	return func() reg.VecVirtual {
		mixed := compute(build.VXORPS, key, compute(build.VPMULLD, first, fold(16, counters)))
		mixed = fold(16, compute(build.VPMULLD, second, fold(13, mixed)))
		build.VPADDD(stride, counters, counters)
		return compute(build.VMULPS, unit, compute(build.VCVTDQ2PS, compute(build.VPSRLD, operand.U8(8), mixed)))
	}
}

func ditherKernel(name string, natural bool) {
	w := beginWalk(name, "func(levels, values *float32, elements int, scale, top float32, counter, key uint32)",
		nil, "levels", "values")
	noise, magnitude, one := noiseSource(name), avx2.constant(magnitudeBits), avx2.constant(math.Float32bits(1))
	var bias reg.VecVirtual
	if natural {
		bias = avx2.constant(126)
	}
	w.each(func(at cursor) {
		part := compute(build.VDIVPS, argument("scale"), compute(build.VANDPS, at["values"], magnitude))
		position := compute(build.VMULPS, argument("top"), part)
		var level, excess reg.VecVirtual
		if natural {
			small := compute(build.VCMPPS, compareLess, one, position)
			exponent := compute(build.VPSUBD, bias, compute(build.VPSRLD, operand.U8(23), position))
			level = compute(build.VANDNPS, compute(build.VCVTDQ2PS, exponent), small)
			fraction := compute(build.VPSRLD, operand.U8(9), compute(build.VPSLLD, operand.U8(9), position))
			excess = compute(blend, small, position, compute(build.VSUBPS, one, compute(build.VORPS, one, fraction)))
		} else {
			level = compute(build.VCVTDQ2PS, compute(build.VCVTTPS2DQ, position))
			excess = compute(build.VSUBPS, level, position)
		}
		up := compute(build.VANDPS, one, compute(build.VCMPPS, compareLess, excess, noise()))
		build.VMOVUPS(compute(build.VADDPS, up, level), at["levels"])
	})
	finish()
}

package main

const sliceHeaderBytes = 24

var (
	binaryBuffers  = []string{"dst", "a", "b"}
	convertBuffers = []string{"dst", "source"}
)

// A floatFormat is a type that is summed, in lanes of float32 or float64.
type floatFormat struct {
	name  string
	bytes int
	lanes arrangement
	// Only 16-bit floats have these. narrower loads the constants that its result needs, outside the loop.
	widen    instruction
	narrower func(*assembler) func(vector)
}

var formats = []floatFormat{
	{name: "Float32", bytes: 4, lanes: words4},
	{name: "Float64", bytes: 8, lanes: longs2},
	{"Float16", 2, words4, fromFloat16, func(a *assembler) func(vector) { return func(v vector) { a.update(toFloat16, v) } }},
	{"BFloat16", 2, words4, toHighHalves, bfloat16Narrower},
}

// bfloat16Narrower rounds to nearest even, and keeps a NaN whose payload is in the low half. Not every CPU has BFCVTN.
func bfloat16Narrower(a *assembler) func(vector) {
	one, belowTie, quiet := a.constant(1), a.constant(0x7fff), a.constant(0x00400000)
	return func(value vector) {
		rounded := a.compute(shiftDown16, value)
		a.update(and, rounded, one)
		a.update(add.on(words4), rounded, belowTie)
		a.update(add.on(words4), rounded, value)
		isNumber := a.compute(fcmeq.on(words4), value, value)
		a.set(rounded, insertUnless, a.update(or, value, quiet), isNumber)
		a.set(value, highHalves, rounded)
	}
}

func (f floatFormat) count() int { return vectorBytes / f.lanes.bytes }

func (f floatFormat) load(a *assembler, from place) vector {
	v := a.load(from)
	if f.narrower != nil {
		a.update(f.widen, v)
	}
	return v
}

// storer is called outside the loop.
func (f floatFormat) storer(a *assembler) func(vector, place) {
	if f.narrower == nil {
		return a.store
	}
	narrow := f.narrower(a)
	return func(v vector, to place) {
		a.scoped(func() { narrow(v) })
		a.store(v, to)
	}
}

// broadcast fills a vector with a float64 that emit puts in its low lane.
func (f floatFormat) broadcast(a *assembler, emit func(vector)) vector {
	v := a.vector()
	emit(v)
	if f.lanes == longs2 {
		a.emit("VDUP V%d.D[0], V%d.D2", v, v)
	} else {
		a.emit("FCVTDS F%d, F%d", v, v)
		a.emit("VDUP V%d.S[0], V%d.S4", v, v)
	}
	return v
}

func (a *assembler) reduceKernels() {
	for _, f := range formats {
		a.pairKernel(f, "add", false)
		a.pairKernel(f, "average", true)
		a.foldKernel(f, "sum", false)
		a.foldKernel(f, "mean", true)
		if f.narrower != nil {
			a.conversionKernels(f)
		}
	}
	a.otherKernels()
}

// pairKernel emits the sum, or the mean, of two sources. Multiplying by 0.5 gives the same bits as dividing by 2.
func (a *assembler) pairKernel(f floatFormat, name string, mean bool) {
	a.begin(name+f.name, binaryBuffers, "byte", "", 0)
	store := f.storer(a)
	var half vector
	if mean {
		half = f.broadcast(a, func(v vector) { a.emit("FMOVD $0.5, F%d", v) })
	}
	a.loop(f.count(), []int{f.bytes, f.bytes, f.bytes}, func(at []place) {
		sum := a.update(fadd.on(f.lanes), f.load(a, at[1]), f.load(a, at[2]))
		if mean {
			a.update(fmul.on(f.lanes), sum, half)
		}
		store(sum, at[0])
	})
}

// foldKernel emits the sum, or the mean, of two or more sources, in their order. It reads every source before it
// writes, since the output may be one of them.
func (a *assembler) foldKernel(f floatFormat, name string, mean bool) {
	const dst, first, count, offset, header, left, source = "R0", "R1", "R2", "R3", "R4", "R5", "R8"
	a.function(name+f.name, "dst *byte, sources [][]byte, bytes int", 40)
	a.emit("MOVD dst+0(FP), %s", dst)
	a.emit("MOVD sources_base+8(FP), %s", first)
	a.emit("MOVD sources_len+16(FP), %s", count)
	a.emit("MOVD bytes+32(FP), %s", remaining)
	a.emit("MOVD ZR, %s", offset)
	store, stepBytes := f.storer(a), f.count()*f.bytes
	var divisor vector
	if mean {
		divisor = f.broadcast(a, func(v vector) { a.emit("SCVTFD %s, F%d", count, v) })
	}
	loadNext := func(steps int) (values []vector) {
		a.emit("MOVD.P %d(%s), %s", sliceHeaderBytes, header, source)
		a.emit("ADD %s, %s", offset, source)
		for step := range steps {
			values = append(values, f.load(a, place{source, step * stepBytes, stepBytes}))
		}
		return values
	}
	a.passes(stepBytes, func(steps int) {
		a.emit("MOVD %s, %s", first, header)
		a.emit("SUB $1, %s, %s", count, left)
		sums, label := loadNext(steps), a.newLabel("source")
		a.label(label)
		for step, value := range loadNext(steps) {
			a.update(fadd.on(f.lanes), sums[step], value)
		}
		a.emit("SUB $1, %s", left)
		a.emit("CBNZ %s, %s", left, label)
		for step, sum := range sums {
			if mean {
				a.update(fdiv.on(f.lanes), sum, divisor)
			}
			store(sum, place{dst, step * stepBytes, stepBytes})
		}
		a.emit("ADD $%d, %s", steps*stepBytes, dst)
		a.emit("ADD $%d, %s", steps*stepBytes, offset)
	})
}

func (a *assembler) conversionKernels(f floatFormat) {
	a.begin("accumulate"+f.name, binaryBuffers, "byte", "", 0)
	a.loop(f.count(), []int{4, 4, 2}, func(at []place) {
		a.store(a.update(fadd.on(words4), a.load(at[1]), f.load(a, at[2])), at[0])
	})
	a.begin("widen"+f.name, convertBuffers, "byte", "", 0)
	a.loop(f.count(), []int{4, 2}, func(at []place) { a.store(f.load(a, at[1]), at[0]) })
	a.begin("narrow"+f.name, convertBuffers, "byte", "", 0)
	store := f.storer(a)
	a.loop(f.count(), []int{2, 4}, func(at []place) { store(a.load(at[1]), at[0]) })
}

// otherKernels emits the operations that gradients do not use.
func (a *assembler) otherKernels() {
	kernel := func(name string, size int, i instruction) {
		a.begin(name, binaryBuffers, "byte", "", 0)
		a.loop(vectorBytes/size, []int{size, size, size}, func(at []place) {
			a.store(a.update(i, a.load(at[1]), a.load(at[2])), at[0])
		})
	}
	for _, t := range []struct {
		name     string
		lanes    arrangement
		min, max operation
	}{
		{"Float32", words4, fmin, fmax}, {"Float64", longs2, fmin, fmax}, {"Int8", bytes16, smin, smax},
		{"Uint8", bytes16, umin, umax}, {"Int16", halves8, smin, smax}, {"Int32", words4, smin, smax},
	} {
		kernel("min"+t.name, t.lanes.bytes, t.min.on(t.lanes))
		kernel("max"+t.name, t.lanes.bytes, t.max.on(t.lanes))
	}
	kernel("multiplyFloat32", 4, fmul.on(words4))
	kernel("multiplyFloat64", 8, fmul.on(longs2))
	kernel("addInt8", 1, add.on(bytes16))
	kernel("addInt16", 2, add.on(halves8))
	kernel("addInt32", 4, add.on(words4))
	kernel("addInt64", 8, add.on(longs2))
	kernel("andBytes", 1, and)
	kernel("orBytes", 1, or)
	kernel("xorBytes", 1, xor)
}

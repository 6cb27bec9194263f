package reduce

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"gonum.org/v1/gonum/floats"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

var halves = []tensor.DType{tensor.Float16, tensor.BFloat16}

// byteLengths straddle a vector, the unrolled loops, the prefetch distance and a block.
var byteLengths = []int{0, 8, 24, 32, 56, 64, 120, 256, 328, 1280, 1400, blockBytes + 72}

// stripedLengths straddle the shortest buffer that has stripes, and leave nothing, little and much after them.
var stripedLengths = []int{16<<10 - 8, 16 << 10, 16<<10 + 8, 17<<10 - 8}

func eachPair(visit func(Op, tensor.DType)) {
	for op := Sum; op <= Xor; op++ {
		for dtype := tensor.Float32; dtype.Valid(); dtype++ {
			if Check(op, dtype) == nil {
				visit(op, dtype)
			}
		}
	}
}

// guarded copies data to a random alignment, between bytes that check requires to be untouched.
func guarded(t *testing.T, random *rand.Rand, data []byte) (placed []byte, check func()) {
	const margin = 128
	guard := bytes.Repeat([]byte{0xa5}, margin+random.IntN(64))
	memory := slices.Concat(guard, data, guard)
	return memory[len(guard):][:len(data)], func() {
		t.Helper()
		if !bytes.HasPrefix(memory, guard) || !bytes.HasSuffix(memory, guard) {
			t.Fatalf("a kernel wrote outside its %d bytes", len(data))
		}
	}
}

func TestFoldAtEveryLengthAlignmentAndAlias(t *testing.T) {
	t.Log("the fastest kernel set here is", Kernels())
	random := rand.New(rand.NewPCG(1, 2))
	eachPair(func(op Op, dtype tensor.DType) {
		for _, count := range []int{1, 2, 3, 5} {
			for _, length := range byteLengths {
				elements := length/dtype.Size() + random.IntN(2)
				inputs := make([][]byte, count)
				for i := range inputs {
					inputs[i] = randomElements(random, dtype, elements)
				}
				checkFold(t, random, op, dtype, inputs)
			}
		}
	})
}

func checkFold(t *testing.T, random *rand.Rand, op Op, dtype tensor.DType, inputs [][]byte) {
	want := expectedFold(op, dtype, inputs)
	for _, set := range available {
		for alias := range len(inputs) + 1 { // the last is a buffer of its own
			buffers, checks := make([][]byte, len(inputs)+1), make([]func(), len(inputs)+1)
			for i := range buffers {
				buffers[i], checks[i] = guarded(t, random, inputs[i%len(inputs)])
			}
			set.fold(op, dtype, buffers[alias], buffers[:len(inputs)])
			what := fmt.Sprintf("%s %v of %d sources into buffer %d", set.name, op, len(inputs), alias)
			requireSame(t, what, dtype, buffers[alias], want)
			checks[alias]()
			for i, input := range inputs {
				if i != alias && !bytes.Equal(buffers[i], input) {
					t.Fatalf("%s changed source %d", what, i)
				}
			}
		}
	}
}

func TestLargePairsFoldOnceAndTwice(t *testing.T) {
	random := rand.New(rand.NewPCG(11, 12))
	eachPair(func(op Op, dtype tensor.DType) {
		lengths := []int{0, 328, stripedLengths[2]}
		if op <= Mean && dtype.IsFloat() {
			lengths = append(lengths, stripedLengths...)
		}
		for _, length := range lengths {
			a, b := randomElements(random, dtype, length/dtype.Size()), randomElements(random, dtype, length/dtype.Size())
			checkFold(t, random, op, dtype, [][]byte{a, b})
			checkFoldTwice(t, random, op, dtype, a, b)
		}
	})
}

func checkFoldTwice(t *testing.T, random *rand.Rand, op Op, dtype tensor.DType, a, b []byte) {
	want := expectedFold(op, dtype, [][]byte{a, b})
	for _, set := range available {
		// Buffers 0 and 1 are the sources.
		for _, outputs := range [][2]int{{0, 1}, {1, 0}, {0, 2}, {2, 1}, {2, 3}} {
			buffers, checks := make([][]byte, 4), make([]func(), 4)
			for i, data := range [][]byte{a, b, a, b} {
				buffers[i], checks[i] = guarded(t, random, data)
			}
			set.foldTwice(op, dtype, buffers[outputs[0]], buffers[outputs[1]], (*[2][]byte)(buffers))
			for i, before := range [][]byte{a, b, a, b} {
				what := fmt.Sprintf("buffer %d, after %s %v into buffers %v", i, set.name, op, outputs)
				if checks[i](); slices.Contains(outputs[:], i) {
					requireSame(t, what, dtype, buffers[i], want)
				} else if !bytes.Equal(buffers[i], before) {
					t.Fatalf("%s has changed", what)
				}
			}
		}
	}
}

func checkConversions(t *testing.T, random *rand.Rand, dtype tensor.DType, narrow, wide []byte) {
	wider := dtype.Accumulator()
	widened, narrowed := expectedConversion(wider, dtype, narrow), expectedConversion(dtype, wider, wide)
	sum := expectedFold(Sum, wider, [][]byte{wide, widened})
	for _, set := range available {
		run := func(name string, kernel func(tensor.DType, []byte, []byte), to tensor.DType, before, input, want []byte) {
			dst, check := guarded(t, random, before)
			source, _ := guarded(t, random, input)
			kernel(dtype, dst, source)
			requireSame(t, fmt.Sprint(set.name, " ", name, " ", dtype), to, dst, want)
			check()
		}
		run("widen", set.widen, wider, wide, narrow, widened)
		run("narrow", set.narrow, dtype, narrow, wide, narrowed)
		run("accumulate", set.accumulate, wider, wide, narrow, sum)
	}
}

func TestConversionsAtEveryLengthAndAlignment(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for dtype := tensor.Float32; dtype.Valid(); dtype++ {
		for elements := 0; elements < 1500; elements += 1 + elements/70*97 {
			narrow, wide := randomElements(random, dtype, elements), randomElements(random, dtype.Accumulator(), elements)
			checkConversions(t, random, dtype, narrow, wide)
		}
		elements := stripedLengths[3] / dtype.Size()
		checkConversions(t, random, dtype, randomElements(random, dtype, elements), randomElements(random, dtype.Accumulator(), elements))
	}
}

func everyHalf() []uint16 {
	all := make([]uint16, 1<<16)
	for i := range all {
		all[i] = uint16(i)
	}
	return all
}

func TestEveryHalfValueFolds(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	all, shuffled := everyHalf(), everyHalf()
	random.Shuffle(len(shuffled), func(i, j int) { shuffled[i], shuffled[j] = shuffled[j], shuffled[i] })
	// The mean of neighbours is always a tie.
	a, neighbours, strangers := tensor.BytesOf(all), tensor.BytesOf(append(everyHalf()[1:], 0)), tensor.BytesOf(shuffled)
	for _, dtype := range halves {
		for _, op := range []Op{Sum, Mean} {
			for _, inputs := range [][][]byte{{a, neighbours}, {a, strangers}, {a, neighbours, strangers}} {
				checkFold(t, random, op, dtype, inputs)
			}
		}
	}
}

// Narrowing sees each half value, the tie above it, and the float32 on either side of that tie.
func TestEveryHalfValueConverts(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	all := tensor.BytesOf(everyHalf())
	for _, dtype := range halves {
		checkConversions(t, random, dtype, all, expectedConversion(tensor.Float32, dtype, all))
		values := halfValues()[dtype]
		for _, nudge := range []int32{-1, 0, 1} {
			wide := make([]uint32, 1<<16)
			for i := range wide {
				if magnitude := i & 0x7fff; magnitude+1 < len(values) {
					wide[i] = math.Float32bits(float32((values[magnitude]+values[magnitude+1])/2)) + uint32(nudge)
				} else { // NaNs whose payload rounding would drop, or carry out of
					wide[i] = []uint32{0x7f800001, 0x7fffffff, 0x7f808000}[i%3]
				}
				wide[i] |= uint32(i) >> 15 << 31
			}
			checkConversions(t, random, dtype, all, tensor.BytesOf(wide))
		}
	}
}

func TestSumMatchesGonum(t *testing.T) {
	random := rand.New(rand.NewPCG(9, 10))
	sources := [][]byte{randomElements(random, tensor.Float64, 10007)}
	want := slices.Clone(tensor.View[float64](sources[0]))
	for len(sources) < 20 {
		next := make([]float64, len(want))
		for i := range next {
			next[i] = random.NormFloat64()
		}
		floats.Add(want, next)
		sources = append(sources, tensor.BytesOf(next))
		for _, set := range available {
			got := make([]byte, len(sources[0]))
			set.fold(Sum, tensor.Float64, got, sources)
			requireSame(t, set.name, tensor.Float64, got, tensor.BytesOf(want))
		}
	}
}

// The page after the buffer is unreadable, so a kernel that reads too far faults.
func TestKernelsStopAtTheEndOfMemory(t *testing.T) {
	size := 16 * os.Getpagesize()
	memory, err := unix.Mmap(-1, 0, 2*size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(memory) }()
	if err := unix.Mprotect(memory[size:], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	for _, set := range available {
		for _, length := range slices.Concat(byteLengths, stripedLengths) {
			last, wide := memory[size-length:size], memory[size-2*length:size]
			eachPair(func(op Op, dtype tensor.DType) {
				set.fold(op, dtype, last, [][]byte{last, last})
				set.fold(op, dtype, last, [][]byte{last, last, last})
			})
			for _, dtype := range halves {
				set.widen(dtype, wide, last)
				set.narrow(dtype, last, wide)
				set.accumulate(dtype, wide, last)
			}
		}
	}
	if !bytes.Equal(memory[:size], make([]byte, size)) {
		t.Error("folding zeros made something else")
	}
}

func TestNothingAllocates(t *testing.T) {
	a, b, wide := make([]byte, 5000), make([]byte, 5000), make([]byte, 10000)
	pair, triple := [][]byte{a, b}, [][]byte{a, b, b}
	for _, set := range available {
		eachPair(func(op Op, dtype tensor.DType) {
			accumulator := wide[:widenedBytes(dtype, a)]
			for i, call := range []func(){
				func() { set.fold(op, dtype, a, pair) },
				func() { set.fold(op, dtype, a, triple) },
				func() { set.foldTwice(op, dtype, a, b, (*[2][]byte)(pair)) },
				func() { set.accumulate(dtype, accumulator, a) },
				func() { set.widen(dtype, accumulator, a) },
				func() { set.narrow(dtype, a, accumulator) },
			} {
				// Many runs of one call, since under the race detector a sync.Pool drops a quarter of what it is given.
				if count := testing.AllocsPerRun(20, call); count != 0 {
					t.Errorf("call %d of %s %v of %v allocates %v times", i, set.name, op, dtype, count)
				}
			}
		})
	}
}

func TestMisusePanicsBeforeWriting(t *testing.T) {
	dst, ones := make([]byte, 128), bytes.Repeat([]byte{1}, 128)
	for name, misuse := range map[string]func(){
		"no source":     func() { Fold(Sum, tensor.Int8, dst, nil) },
		"short source":  func() { Fold(Sum, tensor.Float32, dst, [][]byte{ones, ones, ones[:64]}) },
		"bitwise float": func() { Fold(Or, tensor.Float32, dst, [][]byte{ones, ones}) },
		"short twin":    func() { FoldTwice(Sum, tensor.Float32, dst, ones[:64], &[2][]byte{ones, ones}) },
		"accumulate":    func() { Accumulate(tensor.Float16, dst, ones) },
		"widen":         func() { Widen(tensor.BFloat16, dst, ones) },
		"narrow":        func() { Narrow(tensor.BFloat16, dst, ones) },
	} {
		t.Run(name, func(t *testing.T) {
			defer func() {
				if recover() == nil || slices.Max(dst) != 0 {
					t.Error("it did not panic, or wrote first")
				}
			}()
			misuse()
		})
	}
}

func TestCheckRefuses(t *testing.T) {
	for op, dtype := range map[Op]tensor.DType{Xor + 1: tensor.Int8, Sum: 0, And: tensor.BFloat16, Mean: tensor.Bool} {
		if err := Check(op, dtype); status.CodeOf(err) != status.Argument {
			t.Errorf("%v of %v: %v", op, dtype, err)
		}
	}
}

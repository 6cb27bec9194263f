package main

import (
	"bytes"
	"fmt"
	"strings"
)

const (
	vectorBytes = 16
	unroll      = 4
)

// R0 to R5 point into a kernel's buffers, in the order of its parameters. These are the other general registers.
const (
	remaining = "R6"
	scratch   = "R7"
)

type vector uint32

// A place is a vector's memory, or half of it for 16-bit floats.
type place struct {
	base          string
	offset, bytes int
}

// An assembler collects a package's assembly and its declarations.
type assembler struct {
	text, stubs bytes.Buffer
	free        vector // the first register that is not in use
	labels      int
}

func (a *assembler) emit(format string, arguments ...any) {
	fmt.Fprintf(&a.text, "\t"+format+"\n", arguments...)
}

func (a *assembler) label(name string) { fmt.Fprintf(&a.text, "\n%s:\n", name) }

func (a *assembler) function(name, parameters string, argumentBytes int) {
	fmt.Fprintf(&a.stubs, "\n//go:noescape\nfunc %sNEON(%s)\n", name, parameters)
	fmt.Fprintf(&a.text, "\nTEXT ·%sNEON(SB), NOSPLIT, $0-%d\n", name, argumentBytes)
	a.free, a.labels = 0, 0
}

// begin starts a function of buffers and a count of elements, and loads those. More parameters may follow them.
func (a *assembler) begin(name string, buffers []string, element, more string, moreBytes int) {
	a.function(name, strings.Join(buffers, ", ")+" *"+element+", elements int"+more, 8*len(buffers)+8+moreBytes)
	for i, buffer := range buffers {
		a.emit("MOVD %s+%d(FP), R%d", buffer, 8*i, i)
	}
	a.emit("MOVD elements+%d(FP), %s", 8*len(buffers), remaining)
}

func (a *assembler) vector() vector {
	if a.free == 32 {
		panic("a kernel needs more than 32 vectors")
	}
	a.free++
	return a.free - 1
}

// scoped frees the vectors that emit takes.
func (a *assembler) scoped(emit func()) {
	free := a.free
	emit()
	a.free = free
}

// set writes an instruction of one or two operands, and returns its result.
func (a *assembler) set(result vector, i instruction, operands ...vector) vector {
	word, registers := i.bits|uint32(result), []any{result}
	for position, operand := range operands {
		word |= uint32(operand) << [...]int{5, 16}[position]
		registers = append(registers, operand)
	}
	a.emit("WORD $0x%08x // %s", word, fmt.Sprintf(i.syntax, registers...))
	return result
}

// compute is set into a new vector.
func (a *assembler) compute(i instruction, operands ...vector) vector {
	return a.set(a.vector(), i, operands...)
}

// update is set into the first operand.
func (a *assembler) update(i instruction, operands ...vector) vector {
	return a.set(operands[0], i, operands...)
}

var moves = map[int]string{8: "FMOVD", 16: "FMOVQ"}

func (a *assembler) load(from place) vector {
	v := a.vector()
	a.emit("%s %d(%s), F%d", moves[from.bytes], from.offset, from.base, v)
	return v
}

func (a *assembler) store(v vector, to place) {
	a.emit("%s F%d, %d(%s)", moves[to.bytes], v, to.offset, to.base)
}

// constant fills every 32-bit lane of a vector.
func (a *assembler) constant(bits uint32) vector {
	v := a.vector()
	a.emit("MOVD $%#x, %s", bits, scratch)
	a.emit("VDUP %s, V%d.S4", scratch, v)
	return v
}

// passes ends a function with an unrolled loop, and then one of single steps. Each step takes count from remaining.
func (a *assembler) passes(count int, body func(steps int)) {
	pass := func(label, next string, steps int) {
		a.label(label)
		a.emit("CMP $%d, %s", steps*count, remaining)
		a.emit("BLT %s", next)
		a.scoped(func() { body(steps) })
		a.emit("SUB $%d, %s", steps*count, remaining)
		a.emit("B %s", label)
	}
	pass("unrolled", "single", unroll)
	pass("single", "done", 1)
	a.label("done")
	a.emit("RET")
}

// loop ends a function by applying step to every group of lanes elements, which have the given size in each buffer.
// A step must read before it writes, since the output may be an input.
func (a *assembler) loop(lanes int, elementBytes []int, step func(at []place)) {
	a.passes(lanes, func(steps int) {
		for i := range steps {
			at := make([]place, len(elementBytes))
			for j, size := range elementBytes {
				at[j] = place{fmt.Sprint("R", j), i * lanes * size, lanes * size}
			}
			a.scoped(func() { step(at) })
		}
		for j, size := range elementBytes {
			a.emit("ADD $%d, R%d", steps*lanes*size, j)
		}
	})
}

func (a *assembler) newLabel(prefix string) string {
	a.labels++
	return fmt.Sprint(prefix, a.labels)
}

// unlessZero skips what emit writes if a general register is zero.
func (a *assembler) unlessZero(register string, emit func()) {
	label := a.newLabel("skip")
	a.emit("CBZ %s, %s", register, label)
	emit()
	a.label(label)
}

package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The layout of reduce's rowMove.
const toAt, fromAt, factorAt, moveBytes = 0, 4, 8, 16

// rowStep handles some lanes of a row, with instructions of that width.
type rowStep func(to, from operand.Mem, value, factor operand.Op, move, multiply, add instruction)

func rowKernels(set isa) {
	rowKernel(set, "copyRows", func(to, from operand.Mem, value, _ operand.Op, move, _, _ instruction) {
		move(from, value)
		move(value, to)
	})
	rowKernel(set, "scaleRows", func(to, from operand.Mem, value, factor operand.Op, move, multiply, _ instruction) {
		multiply(from, factor, value)
		move(value, to)
	})
	rowKernel(set, "addRows", func(to, from operand.Mem, value, factor operand.Op, move, multiply, add instruction) {
		multiply(from, factor, value)
		add(to, value, value)
		move(value, to)
	})
}

// rowKernel runs count moves of float32 rows, and count is above 0. While it works on a line of one move's rows, it
// requests the same line of a later move's, so the list must go on for `ahead` more.
func rowKernel(set isa, name string, step rowStep) {
	build.TEXT(name+set.name, build.NOSPLIT, "func(dst, source, moves *byte, count, ahead, rowBytes int)")
	build.Pragma("noescape")
	load := func(name string) reg.Register { return build.Load(build.Param(name), build.GP64()) }
	dst, source, moves, count, ahead, rowBytes := load("dst"), load("source"), load("moves"), load("count"), load("ahead"), load("rowBytes")
	build.IMUL3Q(operand.U32(moveBytes), ahead, ahead)
	row := func(base reg.Register, number operand.Mem) operand.Mem {
		address := build.GP64()
		build.MOVLQSX(number, address)
		build.IMULQ(rowBytes, address)
		build.ADDQ(base, address)
		return operand.Mem{Base: address}
	}

	build.Label("move")
	now, later := operand.Mem{Base: moves}, operand.Mem{Base: moves, Index: ahead, Scale: 1}
	to, from := row(dst, now.Offset(toAt)), row(source, now.Offset(fromAt))
	laterTo, laterFrom := row(dst, later.Offset(toAt)), row(source, later.Offset(fromAt))
	factor, value, end := set.vector(), set.vector(), build.GP64()
	build.VMOVSD(now.Offset(factorAt), factor.AsX())
	build.VCVTSD2SS(factor.AsX(), factor.AsX(), factor.AsX())
	build.VBROADCASTSS(factor.AsX(), factor)
	build.XORQ(end, end)
	// pass takes steps of so many bytes while they fit the row. During a step, end is where that step ends.
	pass := func(label string, bytes int, body func(at func(operand.Mem) operand.Mem)) {
		build.Label(label)
		build.ADDQ(operand.U32(bytes), end)
		build.CMPQ(end, rowBytes)
		build.JG(operand.LabelRef("after_" + label))
		body(func(row operand.Mem) operand.Mem { return row.Idx(end, 1).Offset(-bytes) })
		build.JL(operand.LabelRef(label)) // Vector instructions keep the flags.
		build.JMP(operand.LabelRef("next"))
		build.Label("after_" + label)
		build.SUBQ(operand.U32(bytes), end)
	}
	pass("line", cacheLineBytes, func(at func(operand.Mem) operand.Mem) {
		build.PREFETCHT0(at(laterFrom))
		build.PREFETCHT0(at(laterTo))
		for offset := 0; offset < cacheLineBytes; offset += set.bytes {
			step(at(to).Offset(offset), at(from).Offset(offset), value, factor, build.VMOVUPS, build.VMULPS, build.VADDPS)
		}
	})
	build.PREFETCHT0(laterFrom.Idx(end, 1))
	build.PREFETCHT0(laterTo.Idx(end, 1))
	pass("quarter", 16, func(at func(operand.Mem) operand.Mem) {
		step(at(to), at(from), value.AsX(), factor.AsX(), build.VMOVUPS, build.VMULPS, build.VADDPS)
	})
	pass("element", 4, func(at func(operand.Mem) operand.Mem) {
		step(at(to), at(from), value.AsX(), factor.AsX(), build.VMOVSS, build.VMULSS, build.VADDSS)
	})

	build.Label("next")
	build.ADDQ(operand.U32(moveBytes), moves)
	build.DECQ(count)
	build.JNZ(operand.LabelRef("move"))
	finish()
}

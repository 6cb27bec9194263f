package main

import (
	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	unroll         = 4
	cacheLineBytes = 64
	// prefetchBytes is how far ahead inputs are requested. The hardware's prefetcher stops at the end of each page.
	prefetchBytes = 1024
)

// A signature is a kernel's Go type and the names of its buffers, the output first.
type signature struct {
	text    string
	buffers []string
}

var (
	binarySignature  = signature{"func(dst, a, b *byte, elements int)", []string{"dst", "a", "b"}}
	convertSignature = signature{"func(dst, source *byte, elements int)", []string{"dst", "source"}}
)

// A stream is a buffer that a kernel walks through.
type stream struct {
	pointer      reg.Register
	elementBytes int
}

// begin starts a function whose buffers have elements of the given sizes.
func begin(set isa, name string, signature signature, elementBytes ...int) []stream {
	build.TEXT(name+set.name, build.NOSPLIT, signature.text)
	build.Pragma("noescape")
	streams := make([]stream, len(signature.buffers))
	for i, buffer := range signature.buffers {
		streams[i] = stream{build.Load(build.Param(buffer), build.GP64()), elementBytes[i]}
	}
	return streams
}

// loop ends a function by applying step to every group of lanes elements. A step must read before it writes, since
// the output may be an input.
//
// The unrolled loop stops where its prefetches would pass the end of the inputs: what follows may be a slot that
// another core is filling, and reading it would take those lines from that core.
func loop(streams []stream, lanes int, step func(at []operand.Mem)) {
	remaining := build.Load(build.Param("elements"), build.GP64())
	ahead := prefetchBytes / streams[len(streams)-1].elementBytes
	pass := func(label, next string, steps, reserve int) {
		build.Label(label)
		build.CMPQ(remaining, operand.U32(steps*lanes+reserve))
		build.JL(operand.LabelRef(next))
		if reserve > 0 {
			prefetch(streams[1:], reserve, steps*lanes)
		}
		for i := range steps {
			at := make([]operand.Mem, len(streams))
			for j, stream := range streams {
				at[j] = operand.Mem{Base: stream.pointer, Disp: i * lanes * stream.elementBytes}
			}
			step(at)
		}
		for _, stream := range streams {
			build.ADDQ(operand.U32(steps*lanes*stream.elementBytes), stream.pointer)
		}
		build.SUBQ(operand.U32(steps*lanes), remaining)
		build.JMP(operand.LabelRef(label))
	}
	pass("unrolled", "single", unroll, ahead)
	pass("single", "done", 1, 0)
	finish()
}

// finish leaves the upper lanes clear, or Go's SSE code would stall.
func finish() {
	build.Label("done")
	build.VZEROUPPER()
	build.RET()
}

// prefetch requests count elements of each input, starting ahead elements from its pointer.
func prefetch(inputs []stream, ahead, count int) {
	for _, input := range inputs {
		for offset := 0; offset < count*input.elementBytes; offset += cacheLineBytes {
			build.PREFETCHT0(operand.Mem{Base: input.pointer, Disp: ahead*input.elementBytes + offset})
		}
	}
}

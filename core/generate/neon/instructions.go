package main

// An instruction is a vector instruction that Go's assembler lacks or names otherwise, so it is written as a word.
// None is a fused multiply-add, which would round otherwise than the portable code.
type instruction struct {
	// syntax is Arm's, with a verb for the result's register and for each operand's.
	syntax string
	bits   uint32
}

// An arrangement is the lanes of a vector, with the bits that choose it in an integer and in a float instruction.
type arrangement struct {
	name           string
	bytes          int
	integer, float uint32
}

var (
	bytes16 = arrangement{"16b", 1, 0, 0}
	halves8 = arrangement{"8h", 2, 1 << 22, 0}
	words4  = arrangement{"4s", 4, 2 << 22, 0}
	longs2  = arrangement{"2d", 8, 3 << 22, 1 << 22}
)

// An operation has two operands, and an instruction for each arrangement.
type operation struct {
	name    string
	bits    uint32
	isFloat bool
}

var (
	fadd  = operation{"fadd", 0x4e20d400, true}
	fsub  = operation{"fsub", 0x4ea0d400, true}
	fmul  = operation{"fmul", 0x6e20dc00, true}
	fdiv  = operation{"fdiv", 0x6e20fc00, true}
	fmin  = operation{"fmin", 0x4ea0f400, true} // It and fmax propagate NaN, and put -0 below +0.
	fmax  = operation{"fmax", 0x4e20f400, true}
	fcmeq = operation{"fcmeq", 0x4e20e400, true}
	fcmgt = operation{"fcmgt", 0x6ea0e400, true}
	facgt = operation{"facgt", 0x6ea0ec00, true} // It compares magnitudes.
	add   = operation{"add", 0x4e208400, false}
	smin  = operation{"smin", 0x4e206c00, false}
	smax  = operation{"smax", 0x4e206400, false}
	umin  = operation{"umin", 0x6e206c00, false}
	umax  = operation{"umax", 0x6e206400, false}
)

func (op operation) on(lanes arrangement) instruction {
	size := lanes.integer
	if op.isFloat {
		size = lanes.float
	}
	register := "v%d." + lanes.name
	return instruction{op.name + " " + register + ", " + register + ", " + register, op.bits | size}
}

var (
	and = instruction{"and v%d.16b, v%d.16b, v%d.16b", 0x4e201c00}
	or  = instruction{"orr v%d.16b, v%d.16b, v%d.16b", 0x4ea01c00}
	xor = instruction{"eor v%d.16b, v%d.16b, v%d.16b", 0x6e201c00}
	// These take a value and a mask. The first clears the value under the mask, and the others insert it in the result.
	clearWhere   = instruction{"bic v%d.16b, v%d.16b, v%d.16b", 0x4e601c00}
	insertWhere  = instruction{"bit v%d.16b, v%d.16b, v%d.16b", 0x6ea01c00}
	insertUnless = instruction{"bif v%d.16b, v%d.16b, v%d.16b", 0x6ee01c00}

	squareRoot   = instruction{"fsqrt v%d.4s, v%d.4s", 0x6ea1f800}
	fromFloat16  = instruction{"fcvtl v%d.4s, v%d.4h", 0x0e217800}
	toFloat16    = instruction{"fcvtn v%d.4h, v%d.4s", 0x0e216800}
	toHighHalves = instruction{"shll v%d.4s, v%d.4h, #16", 0x2e613800}
	highHalves   = instruction{"shrn v%d.4h, v%d.4s, #16", 0x0f108400}
	shiftDown16  = instruction{"ushr v%d.4s, v%d.4s, #16", 0x6f300400}
)

#include "go_asm.h"
#include "textflag.h"

// func copyStripes(to, from *byte, stripeBytes int)
TEXT ·copyStripes(SB), NOSPLIT, $0-24
	MOVQ to+0(FP), DI
	MOVQ from+8(FP), SI
	MOVQ stripeBytes+16(FP), DX
	XORQ AX, AX

turn:
	MOVQ AX, BX
	MOVQ $const_Stripes, CX

stripe:
	VMOVUPS (SI)(BX*1), Y0
	VMOVUPS 32(SI)(BX*1), Y1
	VMOVUPS 64(SI)(BX*1), Y2
	VMOVUPS 96(SI)(BX*1), Y3
	VMOVUPS Y0, (DI)(BX*1)
	VMOVUPS Y1, 32(DI)(BX*1)
	VMOVUPS Y2, 64(DI)(BX*1)
	VMOVUPS Y3, 96(DI)(BX*1)
	ADDQ    DX, BX
	DECQ    CX
	JNZ     stripe

	ADDQ $const_StepBytes, AX
	CMPQ AX, DX
	JB   turn
	VZEROUPPER
	RET

// func takeStripes(to, from *byte, stripeBytes int)
TEXT ·takeStripes(SB), NOSPLIT, $0-24
	MOVQ to+0(FP), DI
	MOVQ from+8(FP), SI
	MOVQ stripeBytes+16(FP), DX
	XORQ AX, AX

turn:
	MOVQ AX, BX
	MOVQ $const_Stripes, CX

stripe:
	VMOVUPS (SI)(BX*1), Y0
	VMOVUPS 32(SI)(BX*1), Y1
	VMOVUPS 64(SI)(BX*1), Y2
	VMOVUPS 96(SI)(BX*1), Y3
	VMOVUPS X0, (SI)(BX*1)
	VMOVUPS X2, 64(SI)(BX*1)
	VMOVUPS Y0, (DI)(BX*1)
	VMOVUPS Y1, 32(DI)(BX*1)
	VMOVUPS Y2, 64(DI)(BX*1)
	VMOVUPS Y3, 96(DI)(BX*1)
	ADDQ    DX, BX
	DECQ    CX
	JNZ     stripe

	ADDQ $const_StepBytes, AX
	CMPQ AX, DX
	JB   turn
	VZEROUPPER
	RET

// func claimLines(data *byte, bytes int)
TEXT ·claimLines(SB), NOSPLIT, $0-16
	MOVQ data+0(FP), SI
	MOVQ bytes+8(FP), DX
	ADDQ SI, DX

line:
	MOVBLZX (SI), AX
	MOVB    AX, (SI)
	ADDQ    $64, SI
	CMPQ    SI, DX
	JB      line
	RET

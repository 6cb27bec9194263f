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

// func streamLines(to, from *byte, lines int)
TEXT ·streamLines(SB), NOSPLIT, $0-24
	MOVQ to+0(FP), DI
	MOVQ from+8(FP), SI
	MOVQ lines+16(FP), CX

line:
	MOVOU  (SI), X0
	MOVOU  16(SI), X1
	MOVOU  32(SI), X2
	MOVOU  48(SI), X3
	MOVNTO X0, (DI)
	MOVNTO X1, 16(DI)
	MOVNTO X2, 32(DI)
	MOVNTO X3, 48(DI)
	ADDQ   $64, SI
	ADDQ   $64, DI
	DECQ   CX
	JNZ    line

	// These stores are not ordered before later ones, such as one that publishes the data.
	SFENCE
	RET

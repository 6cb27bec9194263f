#include "go_asm.h"
#include "textflag.h"

// COPY_ROW copies DX bytes, of which R8 come before the last vector. That one may overlap the one before it.
#define COPY_ROW(from, to) \
	XORQ    AX, AX            \
	JMP     test              \
four:                         \
	VMOVUPS (from)(AX*1), Y0  \
	VMOVUPS 32(from)(AX*1), Y1 \
	VMOVUPS 64(from)(AX*1), Y2 \
	VMOVUPS 96(from)(AX*1), Y3 \
	VMOVUPS Y0, (to)(AX*1)    \
	VMOVUPS Y1, 32(to)(AX*1)  \
	VMOVUPS Y2, 64(to)(AX*1)  \
	VMOVUPS Y3, 96(to)(AX*1)  \
	ADDQ    $128, AX          \
test:                         \
	LEAQ    128(AX), CX       \
	CMPQ    CX, DX            \
	JBE     four              \
	CMPQ    AX, DX            \
	JEQ     copied            \
one:                          \
	CMPQ    AX, R8            \
	CMOVQHI R8, AX            \
	VMOVUPS (from)(AX*1), Y0  \
	VMOVUPS Y0, (to)(AX*1)    \
	ADDQ    $32, AX           \
	CMPQ    AX, DX            \
	JB      one               \
copied:

// BEGIN leaves the block from DI to R9, and the starts at BX.
#define BEGIN \
	MOVQ block_base+0(FP), DI   \
	MOVQ block_len+8(FP), R9    \
	ADDQ DI, R9                 \
	MOVQ starts_base+24(FP), BX \
	MOVQ rowBytes+48(FP), DX    \
	LEAQ -const_vectorBytes(DX), R8

// func gatherAVX(block []byte, starts []*byte, rowBytes int)
TEXT ·gatherAVX(SB), NOSPLIT, $0-56
	BEGIN
	MOVQ    starts_len+32(FP), R10
	MOVQ    $const_prefetchedBytes, R11
	CMPQ    DX, R11
	CMOVQLT DX, R11

row:
	CMPQ R10, $const_rowsAhead
	JLE  copy
	MOVQ (8*const_rowsAhead)(BX), SI
	LEAQ (SI)(R11*1), CX
	ANDQ $-const_lineBytes, SI

line:
	PREFETCHT0 (SI)
	ADDQ       $const_lineBytes, SI
	CMPQ       SI, CX
	JB         line

copy:
	MOVQ (BX), SI
	COPY_ROW(SI, DI)
	ADDQ $8, BX
	DECQ R10
	ADDQ DX, DI
	CMPQ DI, R9
	JB   row
	VZEROUPPER
	RET

// func scatterAVX(block []byte, starts []*byte, rowBytes int)
TEXT ·scatterAVX(SB), NOSPLIT, $0-56
	BEGIN

row:
	MOVQ (BX), SI
	COPY_ROW(DI, SI)
	ADDQ $8, BX
	ADDQ DX, DI
	CMPQ DI, R9
	JB   row
	VZEROUPPER
	RET

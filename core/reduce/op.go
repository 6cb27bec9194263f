package reduce

import (
	"fmt"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
)

// Op is a way to combine elements. The values are those of gradwire.h and of the wire.
type Op uint8

// The operations.
const (
	Sum Op = iota
	Mean
	Min
	Max
	Prod
	And
	Or
	Xor
)

var opNames = [...]string{
	Sum: "sum", Mean: "mean", Min: "min", Max: "max", Prod: "prod", And: "band", Or: "bor", Xor: "bxor",
}

func (op Op) String() string {
	if op > Xor {
		return fmt.Sprintf("op(%d)", uint8(op))
	}
	return opNames[op]
}

// Check refuses a pair that Fold cannot compute.
func Check(op Op, dtype tensor.DType) error {
	switch {
	case op > Xor:
		return status.Errorf(status.Argument, "unknown %v; use sum, mean, min, max, prod, band, bor or bxor", op)
	case !dtype.Valid():
		return status.Errorf(status.Argument, "unknown %v", dtype)
	case op >= And && dtype.IsFloat():
		return status.Errorf(status.Argument, "%v is bitwise and cannot reduce %v; use an integer or bool tensor", op, dtype)
	case op == Mean && dtype == tensor.Bool:
		return status.Errorf(status.Argument, "bool has no mean; convert the tensor to a number type first")
	}
	return nil
}

package tensor

import (
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
)

// Limits on a tensor. MaxBytes keeps every product of sizes far from overflow.
const (
	MaxDimensions = 32
	MaxBytes      = 1 << 46
)

// Spec is what workers must agree on about a tensor.
type Spec struct {
	DType DType   `json:"dtype"`
	Shape []int64 `json:"shape"`
}

// Tensor is a contiguous row-major array. Data belongs to the caller and has Bytes() bytes.
type Tensor struct {
	Spec
	Data []byte
}

// Check refuses a spec whose size cannot be computed. The other methods assume that it passed.
func (s Spec) Check() error {
	if !s.DType.Valid() {
		return status.Errorf(status.Argument, "unknown %v", s.DType)
	}
	if len(s.Shape) > MaxDimensions {
		return status.Errorf(status.Argument, "a tensor has %d dimensions; the limit is %d", len(s.Shape), MaxDimensions)
	}
	bytes := int64(s.DType.Size())
	for _, extent := range s.Shape {
		if extent < 0 {
			return status.Errorf(status.Argument, "%v has a negative dimension", s)
		}
		if extent > MaxBytes/bytes {
			return status.Errorf(status.Argument, "%v is over the limit of %d bytes", s, int64(MaxBytes))
		}
		bytes *= max(extent, 1)
	}
	return nil
}

// Elements is the product of the shape: 1 for a 0-d tensor.
func (s Spec) Elements() int {
	count := 1
	for _, extent := range s.Shape {
		count *= int(extent)
	}
	return count
}

// Bytes is the size of the data.
func (s Spec) Bytes() int { return s.Elements() * s.DType.Size() }

// Equal reports whether both dtype and shape match.
func (s Spec) Equal(other Spec) bool {
	return s.DType == other.DType && slices.Equal(s.Shape, other.Shape)
}

// String prints the shape as Python does, as in "float32 (2, 3)".
func (s Spec) String() string {
	extents := make([]string, len(s.Shape))
	for i, extent := range s.Shape {
		extents[i] = strconv.FormatInt(extent, 10)
	}
	closing := ")"
	if len(extents) == 1 {
		closing = ",)"
	}
	return s.DType.String() + " (" + strings.Join(extents, ", ") + closing
}

// Element is a Go type that tensor data can be viewed as.
type Element interface {
	~int8 | ~uint8 | ~int16 | ~uint16 | ~int32 | ~uint32 | ~int64 | ~uint64 | ~float32 | ~float64
}

// View reinterprets data as elements, without a copy.
func View[T Element](data []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), len(data)/int(unsafe.Sizeof(element)))
}

// BytesOf reinterprets elements as bytes, without a copy.
func BytesOf[T Element](elements []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(elements))), len(elements)*int(unsafe.Sizeof(element)))
}

// Same reports whether a and b are exactly the same memory.
func Same(a, b []byte) bool {
	return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0])
}

// Overlap reports whether a and b share any byte.
func Overlap(a, b []byte) bool {
	if len(a) == 0 || len(b) == 0 {
		return false
	}
	startA, startB := uintptr(unsafe.Pointer(&a[0])), uintptr(unsafe.Pointer(&b[0]))
	return startA < startB+uintptr(len(b)) && startB < startA+uintptr(len(a))
}

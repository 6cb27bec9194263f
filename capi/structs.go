package main

// #include "shim.h"
import "C"

import (
	"fmt"
	"unsafe"

	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
)

// maxCount refuses a count that is surely garbage, before anything is allocated for it.
const maxCount = 1 << 24

// array is the caller's array of structs, which a program built against a later header spaces more widely.
type array[T any] struct {
	first  unsafe.Pointer
	stride uintptr
}

func arrayOf[T any](name string, first *T, count C.size_t) (array[T], error) {
	if count == 0 {
		return array[T]{}, nil
	}
	if first == nil {
		return array[T]{}, null(name)
	}
	if count > maxCount {
		return array[T]{}, status.Errorf(status.Argument, "%s has %d elements; the limit is %d", name, count, maxCount)
	}
	size := uintptr(*(*C.size_t)(unsafe.Pointer(first)))
	if known := unsafe.Sizeof(*first); size < known || size > 4096 || size%unsafe.Alignof(*first) != 0 {
		return array[T]{}, status.Errorf(status.Argument, "%s has struct_size %d; set it to the struct's sizeof, %d", name, size, known)
	}
	return array[T]{unsafe.Pointer(first), size}, nil
}

// extended takes one struct, which may be of an earlier release's size. It then gets its later fields from defaults.
func extended[T any](name string, given *T, earlierSize uintptr, defaults T) (*T, error) {
	if uintptr(*(*C.size_t)(unsafe.Pointer(given))) != earlierSize {
		_, err := arrayOf(name, given, 1)
		return given, err
	}
	copy(unsafe.Slice((*byte)(unsafe.Pointer(&defaults)), earlierSize), unsafe.Slice((*byte)(unsafe.Pointer(given)), earlierSize))
	return &defaults, nil
}

func (a array[T]) at(i int) *T { return (*T)(unsafe.Add(a.first, uintptr(i)*a.stride)) }

// borrowString views a C string, for the length of the call, and no further than limit+1 bytes.
func borrowString(text *C.char, limit int) string {
	length := 0
	for length <= limit && *(*byte)(unsafe.Add(unsafe.Pointer(text), length)) != 0 {
		length++
	}
	return unsafe.String((*byte)(unsafe.Pointer(text)), length)
}

// readKeys borrows the names.
func readKeys(first *C.gw_key, count C.size_t) ([]kvstore.Key, error) {
	given, err := arrayOf("keys", first, count)
	if err != nil {
		return nil, err
	}
	keys := make([]kvstore.Key, count)
	for i := range keys {
		if key := given.at(i); key.name != nil {
			keys[i] = kvstore.Key{Named: true, Name: borrowString(key.name, kvstore.MaxKeyBytes)}
		} else {
			keys[i].Number = int64(key.number)
		}
	}
	return keys, nil
}

// readTensors copies the shapes, since a request outlives them, and borrows the data.
func readTensors(name string, first *C.gw_tensor, count C.size_t) ([]tensor.Tensor, error) {
	given, err := arrayOf(name, first, count)
	if err != nil {
		return nil, err
	}
	tensors, extents := make([]tensor.Tensor, count), make([]int64, 0, 2*count)
	for i := range tensors {
		if tensors[i], extents, err = readTensor(given.at(i), extents); err != nil {
			return nil, fmt.Errorf("%s[%d]: %w", name, i, err)
		}
	}
	return tensors, nil
}

func readTensor(given *C.gw_tensor, extents []int64) (read tensor.Tensor, _ []int64, err error) {
	switch {
	case given.ndim < 0 || given.ndim > tensor.MaxDimensions:
		return read, nil, status.Errorf(status.Argument, "ndim is %d; it must be from 0 to %d", given.ndim, tensor.MaxDimensions)
	case given.ndim > 0 && given.shape == nil:
		return read, nil, null("shape")
	case given.dtype < 0 || given.dtype > 255:
		return read, nil, status.Errorf(status.Argument, "unknown dtype(%d)", given.dtype)
	}
	extents = append(extents, unsafe.Slice((*int64)(unsafe.Pointer(given.shape)), given.ndim)...)
	read.Spec = tensor.Spec{DType: tensor.DType(given.dtype), Shape: extents[len(extents)-int(given.ndim) : len(extents) : len(extents)]}
	if err := read.Check(); err != nil {
		return read, nil, err
	}
	switch bytes := read.Bytes(); {
	case bytes == 0:
	case given.data == nil:
		return read, nil, null("data")
	case uintptr(given.data)%uintptr(read.DType.Size()) != 0:
		return read, nil, status.Errorf(status.Argument, "data is not aligned to the size of a %v", read.DType)
	default:
		read.Data = unsafe.Slice((*byte)(given.data), bytes)
	}
	return read, extents, nil
}

package main

// #include "shim.h"
import "C"

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// maxCount refuses a count that is surely garbage, before anything is allocated for it.
const maxCount = 1 << 24

// array is the caller's array of structs, which a program built against a later header spaces more widely.
type array[T any] struct {
	first  unsafe.Pointer
	stride uintptr
}

// arrayOf takes structs that the library reads, and that have no padding at their end.
func arrayOf[T any](name string, first *T, count C.size_t) (array[T], error) {
	return arrayOfKnown(name, first, count, unsafe.Sizeof(*first))
}

// arrayOfKnown takes structs of which this release reads the first known bytes. What follows them in a larger struct
// is a later release's fields, and must be zero: to ignore one would be to run something else than was asked for.
func arrayOfKnown[T any](name string, first *T, count C.size_t, known uintptr) (array[T], error) {
	given, err := stridedArray(name, first, count, known)
	if err != nil || given.stride < known+unsafe.Alignof(*first) {
		return given, err // The rest is padding, which may hold anything.
	}
	for i := range int(count) {
		unknown := unsafe.Slice((*byte)(unsafe.Pointer(given.at(i))), given.stride)[known:]
		if at := slices.IndexFunc(unknown, func(b byte) bool { return b != 0 }); at >= 0 {
			return array[T]{}, status.Errorf(status.Argument, "%s sets a field, at byte %d, that gradwire %s does not know; "+
				"upgrade the library to the release whose header the program was built with, or leave the field zero", name, int(known)+at, core.Version)
		}
	}
	return given, nil
}

func stridedArray[T any](name string, first *T, count C.size_t, known uintptr) (array[T], error) {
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
	if size < known || size > 4096 || size%unsafe.Alignof(*first) != 0 {
		return array[T]{}, status.Errorf(status.Argument, "%s has struct_size %d; set it to the struct's sizeof, %d", name, size, unsafe.Sizeof(*first))
	}
	return array[T]{unsafe.Pointer(first), size}, nil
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
func readKeys(first *C.gw_key, count C.size_t) ([]worker.Key, error) {
	given, err := arrayOf("keys", first, count)
	if err != nil {
		return nil, err
	}
	keys := make([]worker.Key, count)
	for i := range keys {
		if key := given.at(i); key.name != nil {
			keys[i] = worker.Key{Named: true, Name: borrowString(key.name, worker.MaxKeyBytes)}
		} else {
			keys[i].Number = int64(key.number)
		}
	}
	return keys, nil
}

// readTensors copies the shapes, since a request outlives them, and borrows the data.
func readTensors(name string, first *C.gw_tensor, count C.size_t) ([]tensor.Tensor, error) {
	tensors, _, err := appendTensors([]tensor.Tensor{}, nil, name, first, count)
	return tensors, err
}

// appendTensors is readTensors into the given memory. The shapes go in extents.
func appendTensors(tensors []tensor.Tensor, extents []int64, name string, first *C.gw_tensor, count C.size_t) ([]tensor.Tensor, []int64, error) {
	given, err := arrayOf(name, first, count)
	if err != nil {
		return nil, nil, err
	}
	tensors = slices.Grow(tensors, int(count))
	extents = slices.Grow(extents, 2*int(count))
	for i := range int(count) {
		var read tensor.Tensor
		if read, extents, err = readTensor(given.at(i), extents); err != nil {
			return nil, nil, fmt.Errorf("%s[%d]: %w", name, i, err)
		}
		tensors = append(tensors, read)
	}
	return tensors, extents, nil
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

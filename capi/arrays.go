package main

// #include "shim.h"
import "C"

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// readArrays borrows the data, and copies the rest, since a request outlives it.
func readArrays(first *C.gw_array, count C.size_t) ([]versions.Array, error) {
	given, err := arrayOf("arrays", first, count)
	if err != nil {
		return nil, err
	}
	arrays := make([]versions.Array, count)
	for i := range arrays {
		if arrays[i], err = readArray(given.at(i)); err != nil {
			return nil, fmt.Errorf("arrays[%d]: %w", i, err)
		}
	}
	return arrays, nil
}

func readArray(given *C.gw_array) (read versions.Array, err error) {
	switch {
	case given.name == nil:
		return read, null("name")
	case given.dtype == nil:
		return read, null("dtype")
	case given.ndim < 0 || given.ndim > tensor.MaxDimensions:
		return read, status.Errorf(status.Argument, "ndim is %d; it must be from 0 to %d", given.ndim, tensor.MaxDimensions)
	case given.ndim > 0 && given.shape == nil:
		return read, null("shape")
	case given.bytes > 0 && given.data == nil:
		return read, null("data")
	case uint64(given.bytes) > min(versions.MaxBytes, math.MaxInt):
		return read, status.Errorf(status.Argument, "it has %d bytes; the limit is %d", given.bytes, int64(versions.MaxBytes))
	}
	read.Name = strings.Clone(borrowString(given.name, versions.MaxNameBytes))
	read.Type = strings.Clone(borrowString(given.dtype, versions.MaxNameBytes))
	read.Shape = append([]int64{}, unsafe.Slice((*int64)(unsafe.Pointer(given.shape)), given.ndim)...)
	if slices.ContainsFunc(read.Shape, func(extent int64) bool { return extent < 0 }) {
		return read, status.Errorf(status.Argument, "its shape is %v; no extent may be negative", read.Shape)
	}
	if given.bytes > 0 {
		read.Data = unsafe.Slice((*byte)(given.data), given.bytes)
	}
	return read, nil
}

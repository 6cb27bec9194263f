package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"context"
	"slices"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/reader"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// readNames copies the keys, since a request outlives them.
func readNames(first *C.gw_key, count C.size_t) ([]string, error) {
	keys, err := readKeys(first, count)
	names := make([]string, len(keys))
	for i := 0; err == nil && i < len(keys); i++ {
		names[i], err = keys[i].String(), keys[i].Check()
	}
	return names, err
}

// beginReading is withHandle for an export that starts a reader's request. prepare reads the caller's arguments.
func beginReading(message *C.char, handle C.gw_reader, request *C.gw_request, prepare func(*reader.Reader) (func(context.Context) error, error)) C.gw_status {
	if request != nil {
		*request = 0
	}
	return withHandle(message, readers, handle, func(open *reader.Reader) error {
		call, err := prepare(open)
		switch {
		case err != nil:
			return err
		case request == nil: // Nothing can cancel it, so it needs no other thread.
			return call(context.Background())
		}
		return handCall(request, call)
	})
}

//export go_reader_keys
func go_reader_keys(message *C.char, handle C.gw_reader, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withHandle(message, readers, handle, func(open *reader.Reader) error {
		names, err := open.Keys(context.Background())
		if err != nil {
			return err
		}
		var numbers []int64
		var strings []string
		for _, name := range names {
			switch key, err := worker.ParseKey(name); {
			case err != nil:
				return wire.Malformed("the store lists %.100q, which is no key", name)
			case key.Named:
				strings = append(strings, key.Name)
			default:
				numbers = append(numbers, key.Number)
			}
		}
		return putJSON(appendSorted(appendSorted(make([]any, 0, len(names)), numbers), strings), text, capacity, length)
	})
}

func appendSorted[T cmp.Ordered](list []any, items []T) []any {
	slices.Sort(items)
	for _, item := range items {
		list = append(list, item)
	}
	return list
}

//export go_reader_key_info
func go_reader_key_info(message *C.char, handle C.gw_reader, key *C.gw_key, dtype *C.gw_dtype, ndim *C.int32_t, shape *C.int64_t) C.gw_status {
	return withHandle(message, readers, handle, func(open *reader.Reader) error {
		names, err := readNames(key, 1)
		var spec tensor.Spec
		if err == nil {
			spec, err = open.KeyInfo(context.Background(), names[0])
		}
		if err != nil {
			return err
		}
		return putSpec(spec, dtype, ndim, shape)
	})
}

//export go_reader_pull
func go_reader_pull(message *C.char, handle C.gw_reader, count C.size_t, keys *C.gw_key, firstOut *C.gw_tensor, request *C.gw_request) C.gw_status {
	return beginReading(message, handle, request, func(open *reader.Reader) (func(context.Context) error, error) {
		names, namesErr := readNames(keys, count)
		outs, outsErr := readTensors("outs", firstOut, count)
		return func(ctx context.Context) error { return open.Pull(ctx, names, outs) }, cmp.Or(namesErr, outsErr)
	})
}

//export go_reader_row_sparse_pull
func go_reader_row_sparse_pull(message *C.char, handle C.gw_reader, count C.size_t, keys *C.gw_key, firstIDs, firstOut *C.gw_tensor,
	request *C.gw_request) C.gw_status {
	return beginReading(message, handle, request, func(open *reader.Reader) (func(context.Context) error, error) {
		names, namesErr := readNames(keys, count)
		ids, idsErr := readTensors("ids", firstIDs, count)
		outs, outsErr := readTensors("outs", firstOut, count)
		return func(ctx context.Context) error { return open.PullRows(ctx, names, ids, outs) }, cmp.Or(namesErr, idsErr, outsErr)
	})
}

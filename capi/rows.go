package main

// #include "shim.h"
import "C"

import (
	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
	"github.com/gradwire/gradwire/kvstore/table"
)

func readTableSpec(options *C.gw_table_options) (table.Spec, error) {
	if _, err := arrayOf("options", options, 1); err != nil {
		return table.Spec{}, err
	}
	if options.initializer < 0 || options.initializer > 255 {
		return table.Spec{}, status.Errorf(status.Argument, "unknown initializer %d", options.initializer)
	}
	return table.Spec{
		Dim: int(options.dim), Height: int64(options.height), Initializer: table.Initializer(options.initializer),
		Mean: float64(options.mean), Scale: float64(options.scale), Seed: uint64(options.seed),
		Evict: options.evict != 0, MaxRows: int64(options.max_rows), MaxBytes: int64(options.max_bytes),
		MaxAge: int64(options.max_age), AdmitAfter: int64(options.admit_after),
	}, nil
}

//export go_init_table
func go_init_table(message *C.char, handle C.gw_store, key *C.gw_key, options *C.gw_table_options, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *kvstore.Store) (*core.Request, error) {
		keys, err := readKeys(key, 1)
		if err != nil {
			return nil, err
		}
		spec, err := readTableSpec(options)
		if err != nil {
			return nil, err
		}
		return store.InitTable(keys[0], spec)
	})
}

type rowCall func(store *kvstore.Store, keys []kvstore.Key, ids, rows []tensor.Tensor, priority int32) (*core.Request, error)

func byRows(start rowCall, count C.size_t, firstKey *C.gw_key, firstIDs *C.gw_tensor, name string, firstRows *C.gw_tensor,
	priority C.int32_t) func(*kvstore.Store) (*core.Request, error) {
	return func(store *kvstore.Store) (*core.Request, error) {
		keys, ids, err := readKeyed(count, firstKey, "ids", firstIDs)
		if err != nil {
			return nil, err
		}
		rows, err := readTensors(name, firstRows, count)
		if err != nil {
			return nil, err
		}
		return start(store, keys, ids, rows, int32(priority))
	}
}

//export go_row_sparse_push
func go_row_sparse_push(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, ids, rows *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, byRows((*kvstore.Store).PushRows, count, keys, ids, "rows", rows, priority))
}

//export go_row_sparse_pull
func go_row_sparse_pull(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, ids, outs *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, byRows((*kvstore.Store).PullRows, count, keys, ids, "outs", outs, priority))
}

package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// readTableOptions takes a struct that ends before dtype, as the first header's did, to have zeros from there on.
func readTableOptions(given *C.gw_table_options) (options C.gw_table_options, err error) {
	known := unsafe.Sizeof(options)
	if first := unsafe.Offsetof(options.dtype); given != nil && uintptr(given.struct_size) == first {
		known = first
	}
	if _, err = arrayOfKnown("options", given, 1, known); err == nil {
		copy(unsafe.Slice((*byte)(unsafe.Pointer(&options)), known), unsafe.Slice((*byte)(unsafe.Pointer(given)), known))
	}
	return options, err
}

func readTableSpec(given *C.gw_table_options) (table.Spec, error) {
	options, err := readTableOptions(given)
	if err != nil {
		return table.Spec{}, err
	}
	if options.dtype < 0 || options.dtype > 255 {
		return table.Spec{}, status.Errorf(status.Argument, "unknown dtype(%d)", options.dtype)
	}
	precision, err := table.PrecisionOf(cmp.Or(tensor.DType(options.dtype), tensor.Float32))
	if err != nil {
		return table.Spec{}, err
	}
	if options.initializer < 0 || options.initializer > 255 {
		return table.Spec{}, status.Errorf(status.Argument, "unknown initializer %d", options.initializer)
	}
	return table.Spec{
		Dim: int(options.dim), Height: int64(options.height), Initializer: table.Initializer(options.initializer),
		Mean: float64(options.mean), Scale: float64(options.scale), Seed: uint64(options.seed),
		Evict: options.evict != 0, MaxRows: int64(options.max_rows), MaxBytes: int64(options.max_bytes),
		MaxAge: int64(options.max_age), AdmitAfter: int64(options.admit_after), DType: precision, MaxMemory: int64(options.max_memory),
	}, nil
}

func withTableSpec[W node.Waitable](key *C.gw_key, options *C.gw_table_options,
	start func(*worker.Store, worker.Key, table.Spec) (W, error)) func(*worker.Store) (W, error) {
	return func(store *worker.Store) (none W, _ error) {
		keys, keyErr := readKeys(key, 1)
		spec, specErr := readTableSpec(options)
		if err := cmp.Or(keyErr, specErr); err != nil {
			return none, err
		}
		return start(store, keys[0], spec)
	}
}

//export go_init_table
func go_init_table(message *C.char, handle C.gw_store, key *C.gw_key, options *C.gw_table_options, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, withTableSpec(key, options, (*worker.Store).InitTable))
}

//export go_set_initializer
func go_set_initializer(message *C.char, handle C.gw_store, key *C.gw_key, options *C.gw_table_options, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, withTableSpec(key, options, (*worker.Store).SetInitializer))
}

// readRows takes one key, its ids and their rows.
func readRows(key *C.gw_key, givenIDs, givenRows *C.gw_tensor) (_ worker.Key, ids, rows tensor.Tensor, _ error) {
	keys, idList, err := readKeyed(1, key, "ids", givenIDs)
	if err != nil {
		return worker.Key{}, ids, rows, err
	}
	rowList, err := readTensors("rows", givenRows, 1)
	if err != nil {
		return worker.Key{}, ids, rows, err
	}
	return keys[0], idList[0], rowList[0], nil
}

//export go_set_rows
func go_set_rows(message *C.char, handle C.gw_store, givenKey *C.gw_key, givenIDs, givenRows *C.gw_tensor, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Task, error) {
		key, ids, rows, err := readRows(givenKey, givenIDs, givenRows)
		if err != nil {
			return nil, err
		}
		return store.SetRows(key, ids, rows)
	})
}

//export go_delete_rows
func go_delete_rows(message *C.char, handle C.gw_store, key *C.gw_key, givenIDs *C.gw_tensor, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Task, error) {
		keys, ids, err := readKeyed(1, key, "ids", givenIDs)
		if err != nil {
			return nil, err
		}
		return store.DeleteRows(keys[0], ids[0])
	})
}

//export go_scan_rows
func go_scan_rows(message *C.char, handle C.gw_store, givenKey *C.gw_key, cursor *C.int64_t, givenIDs, givenRows *C.gw_tensor, count *C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		key, ids, rows, err := readRows(givenKey, givenIDs, givenRows)
		err = cmp.Or(err, put("count", count, 0))
		if err != nil {
			return err
		}
		if cursor == nil {
			return null("cursor")
		}
		scan := worker.Scan{Cursor: int64(*cursor)}
		task, err := store.ScanRows(key, &scan, ids, rows)
		if err == nil {
			err = hand(task, nil)
		}
		if err == nil {
			*cursor, *count = C.int64_t(scan.Cursor), C.size_t(scan.Count)
		}
		return err
	})
}

type rowCall func(store *worker.Store, keys []worker.Key, ids, rows []tensor.Tensor, priority int32) (*node.Request, error)

func byRows(start rowCall, count C.size_t, firstKey *C.gw_key, firstIDs *C.gw_tensor, name string, firstRows *C.gw_tensor,
	priority C.int32_t, request *C.gw_request, use worker.Use) func(*worker.Store) (*node.Request, error) {
	return func(store *worker.Store) (*node.Request, error) {
		keys, ids, err := readKeyed(count, firstKey, "ids", firstIDs)
		if err != nil {
			return nil, err
		}
		rows, err := readTensors(name, firstRows, count)
		if err == nil {
			err = checkBlocking(store, request, use, keys)
		}
		if err != nil {
			return nil, err
		}
		return start(store, keys, ids, rows, int32(priority))
	}
}

//export go_row_sparse_push
func go_row_sparse_push(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, ids, rows *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, byRows((*worker.Store).PushRows, count, keys, ids, "rows", rows, priority, request, worker.Use{Pushes: true}))
}

//export go_row_sparse_pull
func go_row_sparse_pull(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, ids, outs *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, byRows((*worker.Store).PullRows, count, keys, ids, "outs", outs, priority, request, worker.Use{Pulls: true}))
}

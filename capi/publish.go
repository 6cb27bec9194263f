package main

// #include "shim.h"
import "C"

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

//export go_publish
func go_publish(message *C.char, handle C.gw_store, count C.size_t, first *C.gw_array, version *C.int64_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Task, error) {
		arrays, err := readArrays(first, count)
		if err != nil {
			return nil, err
		}
		if err := put("version", version, 0); err != nil {
			return nil, err
		}
		return store.Publish(arrays, (*int64)(unsafe.Pointer(version)))
	})
}

package main

// #include "shim.h"
import "C"

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func readPlanes(given *C.gw_key, count C.size_t, names **C.char, tensors *C.gw_tensor) (key worker.Key, planes worker.Planes, err error) {
	keys, err := readKeys(given, 1)
	if err != nil {
		return key, planes, err
	}
	if planes.Tensors, err = readTensors("tensors", tensors, count); err != nil {
		return key, planes, err
	}
	if names == nil && count > 0 {
		return key, planes, null("planes")
	}
	for _, name := range unsafe.Slice(names, count) {
		planes.Names = append(planes.Names, C.GoString(name))
	}
	return keys[0], planes, nil
}

// putInfo waits for what ask finds out about one key, and gives it as JSON.
func putInfo[Info any](ask func(worker.Key, *Info) (*node.Task, error), key worker.Key, text *C.char, capacity C.size_t, length *C.size_t) error {
	var info Info
	task, err := ask(key, &info)
	if err == nil {
		err = hand(task, nil)
	}
	if err != nil {
		return err
	}
	return putJSON(info, text, capacity, length)
}

//export go_state_info
func go_state_info(message *C.char, handle C.gw_store, given *C.gw_key, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withKey(message, handle, given, func(store *worker.Store, key worker.Key) error {
		return putInfo(store.StateInfo, key, text, capacity, length)
	})
}

//export go_table_info
func go_table_info(message *C.char, handle C.gw_store, given *C.gw_key, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withKey(message, handle, given, func(store *worker.Store, key worker.Key) error {
		return putInfo(store.TableInfo, key, text, capacity, length)
	})
}

//export go_read_state
func go_read_state(message *C.char, handle C.gw_store, given *C.gw_key, count C.size_t, names **C.char, outs *C.gw_tensor, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Task, error) {
		key, planes, err := readPlanes(given, count, names, outs)
		if err != nil {
			return nil, err
		}
		return store.ReadState(key, planes)
	})
}

//export go_write_state
func go_write_state(message *C.char, handle C.gw_store, given *C.gw_key, class *C.char, steps C.int64_t,
	count C.size_t, names **C.char, values *C.gw_tensor, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Task, error) {
		key, planes, err := readPlanes(given, count, names, values)
		if err != nil {
			return nil, err
		}
		if steps < 0 {
			return nil, status.Errorf(status.Argument, "steps is negative")
		}
		return store.WriteState(key, C.GoString(class), uint64(steps), planes)
	})
}

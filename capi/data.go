package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// begin is withStore for an export that starts a request.
func begin[W node.Waitable](message *C.char, handle C.gw_store, request *C.gw_request, start func(*worker.Store) (W, error)) C.gw_status {
	if request != nil {
		*request = 0
	}
	return withStore(message, handle, func(store *worker.Store) error {
		started, err := start(store)
		if err != nil {
			return err
		}
		return hand(started, request)
	})
}

// checkBlocking refuses a call with no request, if it would wait for its own caller.
func checkBlocking(store *worker.Store, request *C.gw_request, use worker.Use, keys []worker.Key) error {
	if request != nil {
		return nil
	}
	return store.CheckBlocking(use, keys)
}

func readKeyed(count C.size_t, firstKey *C.gw_key, name string, firstTensor *C.gw_tensor) ([]worker.Key, []tensor.Tensor, error) {
	keys, err := readKeys(firstKey, count)
	if err != nil {
		return nil, nil, err
	}
	tensors, err := readTensors(name, firstTensor, count)
	return keys, tensors, err
}

//export go_init
func go_init(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, values *C.gw_tensor, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Request, error) {
		keys, values, err := readKeyed(count, keys, "values", values)
		if err != nil {
			return nil, err
		}
		return store.Init(keys, values)
	})
}

//export go_push
func go_push(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, values *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Request, error) {
		keys, values, err := readKeyed(count, keys, "values", values)
		if err == nil {
			err = checkBlocking(store, request, worker.Use{Pushes: true}, keys)
		}
		if err != nil {
			return nil, err
		}
		return store.Push(keys, values, int32(priority))
	})
}

//export go_pull
func go_pull(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, outs *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Request, error) {
		keys, outs, err := readKeyed(count, keys, "outs", outs)
		if err == nil {
			err = checkBlocking(store, request, worker.Use{Pulls: true}, keys)
		}
		if err != nil {
			return nil, err
		}
		return store.Pull(keys, outs, int32(priority))
	})
}

//export go_pushpull
func go_pushpull(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, values, firstOut *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*node.Request, error) {
		keys, values, err := readKeyed(count, keys, "values", values)
		outs := values
		if err == nil && firstOut != nil {
			outs, err = readTensors("outs", firstOut, count)
		}
		if err == nil {
			err = checkBlocking(store, request, worker.Use{Pushes: true, Pulls: true}, keys)
		}
		if err != nil {
			return nil, err
		}
		return store.PushPull(keys, values, outs, int32(priority))
	})
}

//export go_check_wait
func go_check_wait(message *C.char, handle C.gw_store, count C.size_t, firstKey *C.gw_key, pushes, pulls C.int32_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		if !store.HasClipped() {
			return nil
		}
		keys, err := readKeys(firstKey, count)
		if err != nil {
			return err
		}
		return store.CheckBlocking(worker.Use{Pushes: pushes != 0, Pulls: pulls != 0}, keys)
	})
}

//export go_key_info
func go_key_info(message *C.char, handle C.gw_store, key *C.gw_key, dtype *C.gw_dtype, ndim *C.int32_t, shape *C.int64_t) C.gw_status {
	return withKey(message, handle, key, func(store *worker.Store, key worker.Key) error {
		spec, err := store.Spec(key)
		if err != nil {
			return err
		}
		return putSpec(spec, dtype, ndim, shape)
	})
}

func putSpec(spec tensor.Spec, dtype *C.gw_dtype, ndim *C.int32_t, shape *C.int64_t) error {
	if shape == nil {
		return null("shape")
	}
	copy(unsafe.Slice((*int64)(unsafe.Pointer(shape)), len(spec.Shape)), spec.Shape)
	return cmp.Or(put("dtype", dtype, C.gw_dtype(spec.DType)), put("ndim", ndim, C.int32_t(len(spec.Shape))))
}

//export go_barrier
func go_barrier(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, (*worker.Store).Barrier)
}

//export go_send_barrier
func go_send_barrier(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, (*worker.Store).SendBarrier)
}

//export go_fetch_barrier
func go_fetch_barrier(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, (*worker.Store).FetchBarrier)
}

package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"strings"
	"unsafe"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore"
)

// begin is withStore for an export that starts a request.
func begin[W core.Waitable](message *C.char, handle C.gw_store, request *C.gw_request, start func(*kvstore.Store) (W, error)) C.gw_status {
	if request != nil {
		*request = 0
	}
	return withStore(message, handle, func(store *kvstore.Store) error {
		started, err := start(store)
		if err != nil {
			return err
		}
		return hand(started, request)
	})
}

func readKeyed(count C.size_t, firstKey *C.gw_key, name string, firstTensor *C.gw_tensor) ([]kvstore.Key, []tensor.Tensor, error) {
	keys, err := readKeys(firstKey, count)
	if err != nil {
		return nil, nil, err
	}
	tensors, err := readTensors(name, firstTensor, count)
	return keys, tensors, err
}

//export go_init
func go_init(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, values *C.gw_tensor, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *kvstore.Store) (*core.Request, error) {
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
	return begin(message, handle, request, func(store *kvstore.Store) (*core.Request, error) {
		keys, values, err := readKeyed(count, keys, "values", values)
		if err != nil {
			return nil, err
		}
		return store.Push(keys, values, int32(priority))
	})
}

//export go_pull
func go_pull(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, outs *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *kvstore.Store) (*core.Request, error) {
		keys, outs, err := readKeyed(count, keys, "outs", outs)
		if err != nil {
			return nil, err
		}
		return store.Pull(keys, outs, int32(priority))
	})
}

//export go_pushpull
func go_pushpull(message *C.char, handle C.gw_store, count C.size_t, keys *C.gw_key, values, firstOut *C.gw_tensor,
	priority C.int32_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *kvstore.Store) (*core.Request, error) {
		keys, values, err := readKeyed(count, keys, "values", values)
		outs := values
		if err == nil && firstOut != nil {
			outs, err = readTensors("outs", firstOut, count)
		}
		if err != nil {
			return nil, err
		}
		return store.PushPull(keys, values, outs, int32(priority))
	})
}

//export go_key_info
func go_key_info(message *C.char, handle C.gw_store, key *C.gw_key, dtype *C.gw_dtype, ndim *C.int32_t, shape *C.int64_t) C.gw_status {
	return withStore(message, handle, func(store *kvstore.Store) error {
		keys, err := readKeys(key, 1)
		if err != nil {
			return err
		}
		spec, err := store.Spec(keys[0])
		if err != nil {
			return err
		}
		if shape == nil {
			return null("shape")
		}
		copy(unsafe.Slice((*int64)(unsafe.Pointer(shape)), len(spec.Shape)), spec.Shape)
		return cmp.Or(put("dtype", dtype, C.gw_dtype(spec.DType)), put("ndim", ndim, C.int32_t(len(spec.Shape))))
	})
}

//export go_barrier
func go_barrier(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, (*kvstore.Store).Barrier)
}

//export go_send_barrier
func go_send_barrier(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, (*kvstore.Store).SendBarrier)
}

//export go_fetch_barrier
func go_fetch_barrier(message *C.char, handle C.gw_store, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, (*kvstore.Store).FetchBarrier)
}

//export go_collective
func go_collective(message *C.char, handle C.gw_store, args *C.gw_collective_args, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *kvstore.Store) (started core.Waitable, err error) {
		if _, err := arrayOf("args", args, 1); err != nil {
			return nil, err
		}
		if args.kind < 0 || args.kind > 255 {
			return nil, status.Errorf(status.Argument, "unknown kind of collective, %d", args.kind)
		}
		call := collective.Call{
			Kind: collective.Kind(args.kind), Op: reduce.Op(min(uint32(args.op), 255)), Root: int(args.root), Priority: int32(args.priority),
		}
		if args.name != nil {
			call.Name = strings.Clone(borrowString(args.name, collective.MaxNameBytes))
		}
		if call.Inputs, err = readTensors("inputs", args.inputs, args.num_inputs); err != nil {
			return nil, err
		}
		if call.Outputs, err = readTensors("outputs", args.outputs, args.num_outputs); err != nil {
			return nil, err
		}
		if call.Kind == collective.Send || call.Kind == collective.Receive {
			return store.Message(&call)
		}
		return store.Collective(&call)
	})
}

//export go_source
func go_source(message *C.char, request C.gw_request, out *C.int32_t) C.gw_status {
	return guard(message, func() error {
		work, err := requests.get(uint64(request))
		if err != nil {
			return err
		}
		received, isMessage := work.(*collective.Message)
		if !isMessage {
			return status.Errorf(status.Argument, "request %d is not a receive", request)
		}
		source, err := received.Source()
		if err != nil {
			return err
		}
		return put("source", out, C.int32_t(source))
	})
}

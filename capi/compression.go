package main

// #include "shim.h"
import "C"

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func readCodec(first *C.gw_parameter, count C.size_t) (*compress.Settings, error) {
	given, err := arrayOf("parameters", first, count)
	if err != nil {
		return nil, err
	}
	values := map[string]string{}
	for i := range int(count) {
		parameter := given.at(i)
		if parameter.name == nil || parameter.value == nil {
			return nil, null("a parameter's name or value")
		}
		name := C.GoString(parameter.name)
		if _, repeated := values[name]; repeated {
			return nil, status.Errorf(status.Argument, "the parameter %.64q is given twice", name)
		}
		values[name] = C.GoString(parameter.value)
	}
	return compress.New(values)
}

//export go_set_gradient_compression
func go_set_gradient_compression(message *C.char, handle C.gw_store, parameters *C.gw_parameter, parameterCount C.size_t,
	firstKey *C.gw_key, count C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		keys, err := readChosenKeys(firstKey, count)
		if err != nil {
			return err
		}
		codec, err := readCodec(parameters, parameterCount)
		if err != nil {
			return err
		}
		return store.SetCompression(codec, keys)
	})
}

//export go_undo_push
func go_undo_push(message *C.char, handle C.gw_store, firstKey *C.gw_key, count C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		keys, err := readKeys(firstKey, count)
		if err != nil {
			return err
		}
		return store.UndoPush(keys)
	})
}

//export go_residual_keys
func go_residual_keys(message *C.char, handle C.gw_store, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		keys, err := store.ResidualKeys()
		if err != nil {
			return err
		}
		return putJSON(keys, text, capacity, length)
	})
}

//export go_read_residuals
func go_read_residuals(message *C.char, handle C.gw_store, given *C.gw_key, out unsafe.Pointer, capacity C.size_t, length *C.size_t) C.gw_status {
	return withKey(message, handle, given, func(store *worker.Store, key worker.Key) error {
		if length == nil || out == nil && capacity > 0 {
			return null("data or length")
		}
		bound, err := store.ResidualsBound(key)
		*length = C.size_t(bound)
		if err != nil || capacity < *length {
			return err
		}
		var data []byte
		task, err := store.ReadResiduals(key, &data)
		if err == nil {
			err = hand(task, nil)
		}
		if err != nil {
			return err
		}
		*length = C.size_t(len(data))
		if *length <= capacity {
			copy(unsafe.Slice((*byte)(out), len(data)), data)
		}
		return nil
	})
}

//export go_write_residuals
func go_write_residuals(message *C.char, handle C.gw_store, given *C.gw_key, data unsafe.Pointer, length C.size_t) C.gw_status {
	return withKey(message, handle, given, func(store *worker.Store, key worker.Key) error {
		if data == nil && length > 0 {
			return null("data")
		}
		if length > tensor.MaxBytes {
			return status.Errorf(status.Argument, "residuals of %d bytes are over the limit of %d", length, int64(tensor.MaxBytes))
		}
		return store.WriteResiduals(key, unsafe.Slice((*byte)(data), length))
	})
}

package main

// #include "shim.h"
import "C"

import (
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/kvstore"
	"github.com/gradwire/gradwire/kvstore/compress"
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
	return withStore(message, handle, func(store *kvstore.Store) error {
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

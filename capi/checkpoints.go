package main

// #include "shim.h"
import "C"

import (
	"context"

	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func withDirectory(directory *C.char, start func(*worker.Store, string) (*node.Task, error)) func(*worker.Store) (*node.Task, error) {
	return func(store *worker.Store) (*node.Task, error) {
		if directory == nil {
			return nil, null("directory")
		}
		return start(store, C.GoString(directory))
	}
}

//export go_save
func go_save(message *C.char, handle C.gw_store, directory *C.char, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, withDirectory(directory, (*worker.Store).Save))
}

//export go_load
func go_load(message *C.char, handle C.gw_store, directory *C.char, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, withDirectory(directory, (*worker.Store).Load))
}

//export go_save_incremental
func go_save_incremental(message *C.char, handle C.gw_store, directory *C.char, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, withDirectory(directory, (*worker.Store).SaveIncremental))
}

//export go_save_async
func go_save_async(message *C.char, handle C.gw_store, directory *C.char, incremental C.int32_t, fixed, request *C.gw_request) C.gw_status {
	if fixed != nil {
		*fixed = 0
	}
	return begin(message, handle, request, withDirectory(directory, func(store *worker.Store, directory string) (*node.Task, error) {
		first, written, err := store.SaveAsync(directory, incremental != 0)
		// A call that waits for the whole save may fail, and must then leave the caller no handle.
		if err == nil && request == nil {
			err = hand(written, nil)
		}
		if err == nil {
			err = hand(first, fixed)
		}
		return written, err
	}))
}

//export go_inspect
func go_inspect(message, directory, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return guard(message, func() error {
		if directory == nil {
			return null("directory")
		}
		reader, err := checkpoint.Open(context.Background(), C.GoString(directory))
		if err != nil {
			return err
		}
		defer reader.Close()
		return putJSON(reader.Summary(), text, capacity, length)
	})
}

package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"context"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/observe/survey"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/kvstore/reader"
)

var readers = newTable[*reader.Reader]("reader")

// handCall runs a blocking call on a goroutine of its own, so that the host's thread can take signals and cancel it.
func handCall(request *C.gw_request, call func(context.Context) error) error {
	ctx, cancel := context.WithCancel(context.Background())
	task := node.NewTask(cancel)
	status.Go(task.Complete, func() {
		defer cancel()
		task.Complete(call(ctx))
	})
	return hand(task, request)
}

// stopReaders takes the callers' memory back from every reader. Their handles must still be closed.
func stopReaders() {
	for _, open := range readers.all() {
		open.Close()
	}
}

//export go_connect
func go_connect(message *C.char, given *C.gw_options, out *C.gw_reader, request *C.gw_request) C.gw_status {
	return guard(message, func() error {
		options, err := readOptions(given)
		if err != nil {
			return err
		}
		if out == nil {
			return null("reader")
		}
		guardedProcess()
		made, err := reader.New(options.Arguments, options.CustomerID, getenv)
		if err != nil {
			return err
		}
		if err := handCall(request, made.Connect); err != nil {
			made.Close()
			return err
		}
		*out = C.gw_reader(readers.add(made))
		return nil
	})
}

//export go_reader_close
func go_reader_close(message *C.char, handle C.gw_reader) C.gw_status {
	return guard(message, func() error {
		open, err := readers.remove(uint64(handle))
		if err == nil {
			open.Close()
		}
		return err
	})
}

//export go_reader_stats
func go_reader_stats(message *C.char, handle C.gw_reader, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return withHandle(message, readers, handle, func(open *reader.Reader) error { return putJSON(open.Stats(), text, capacity, length) })
}

//export go_reader_token
func go_reader_token(message *C.char, given *C.gw_options, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return guard(message, func() error {
		options, err := readOptions(given)
		if err != nil {
			return err
		}
		token := cmp.Or(options.Token, getenv("GRADWIRE_TOKEN"))
		if token == "" {
			found, err := config.ResolveReader(options.Arguments, getenv)
			if err == nil {
				err = survey.Find(&found, getenv)
			}
			if err != nil {
				return err
			}
			token = found.Token
		}
		if token == "" {
			return status.Errorf(status.Config, "found no token of that job on this host; ask where its scheduler runs, or set GRADWIRE_TOKEN to the job's")
		}
		if token, err = handshake.ReaderToken(token); err != nil {
			return err
		}
		return putText(token, text, capacity, length)
	})
}

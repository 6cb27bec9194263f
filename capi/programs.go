package main

// #include "shim.h"
import "C"

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/worker"
)

var programs = newTable[*server.Program]("server")

// borrowBytes views the caller's bytes, for the length of the call.
func borrowBytes(name string, data unsafe.Pointer, size C.size_t) ([]byte, error) {
	switch {
	case size > C.GW_MAX_COMMAND_BYTES:
		return nil, status.Errorf(status.Argument, "%s has %d bytes; the limit is %d", name, size, C.GW_MAX_COMMAND_BYTES)
	case size > 0 && data == nil:
		return nil, null(name)
	}
	return unsafe.Slice((*byte)(data), size), nil
}

//export go_server_open
func go_server_open(message *C.char, given *C.gw_options, events C.int32_t, handle *C.gw_server) C.gw_status {
	return guard(message, func() error {
		if err := put("server", handle, 0); err != nil {
			return err
		}
		settings, err := resolveRole(config.Server, given)
		if err != nil {
			return err
		}
		program, err := server.RunProgram(guardedProcess(), settings, server.EventKind(events))
		if err == nil {
			*handle = C.gw_server(programs.add(program))
		}
		return err
	})
}

//export go_server_next
func go_server_next(message *C.char, handle C.gw_server, seconds C.double, out *C.gw_event) C.gw_status {
	return withHandle(message, programs, handle, func(program *server.Program) error {
		if _, err := stridedArray("event", out, 1, unsafe.Sizeof(*out)); err != nil {
			return err
		}
		timeout, err := duration(seconds)
		if err != nil {
			return err
		}
		var written C.gw_event
		delivered, err := program.Next(timeout, func(event *server.Event) { written = eventOf(event) })
		if err != nil {
			return err
		}
		if !delivered {
			return errPending
		}
		// Copied as bytes: the collector must not be shown whatever the caller's struct held where pointers go.
		written.struct_size = out.struct_size
		*(*[C.sizeof_gw_event]byte)(unsafe.Pointer(out)) = *(*[C.sizeof_gw_event]byte)(unsafe.Pointer(&written))
		return nil
	})
}

// eventOf keeps the shape and the key's name in the event's spare memory, which starts as zeros.
func eventOf(event *server.Event) C.gw_event {
	out := C.gw_event{
		id: C.uint64_t(event.ID), customer_id: C.int64_t(event.CustomerID), kind: C.int32_t(event.Kind), sender: C.int32_t(event.Sender),
		head: C.int32_t(event.Head), body: unsafe.Pointer(unsafe.SliceData(event.Body)), body_size: C.size_t(len(event.Body)),
	}
	if event.Kind != server.UpdateEvent {
		return out
	}
	shape, name := tensor.View[int64](event.Spare[:8]), event.Spare[8:]
	shape[0] = int64(len(event.Value) / event.DType.Size())
	slice := func(data []byte) C.gw_tensor {
		return C.gw_tensor{struct_size: C.sizeof_gw_tensor, data: unsafe.Pointer(unsafe.SliceData(data)),
			shape: (*C.int64_t)(unsafe.Pointer(&shape[0])), ndim: 1, dtype: C.gw_dtype(event.DType)}
	}
	key, _ := worker.ParseKey(event.Key) // a worker made it with Key.String
	out.key = C.gw_key{struct_size: C.sizeof_gw_key, number: C.int64_t(key.Number)}
	if key.Named {
		copy(name[:len(name)-1], key.Name)
		out.key.name = (*C.char)(unsafe.Pointer(&name[0]))
	}
	out.offset = C.int64_t(event.Offset)
	out.gradient, out.value = slice(event.Gradient), slice(event.Value)
	return out
}

//export go_server_answer
func go_server_answer(message *C.char, handle C.gw_server, id C.uint64_t, data unsafe.Pointer, size C.size_t, failed *C.char) C.gw_status {
	return withHandle(message, programs, handle, func(program *server.Program) error {
		reply, err := borrowBytes("reply", data, size)
		if err != nil {
			return err
		}
		var failure *string
		if failed != nil {
			failure = new(C.GoString(failed))
		}
		return program.Answer(uint64(id), reply, failure)
	})
}

//export go_server_rank
func go_server_rank(message *C.char, handle C.gw_server, out *C.int32_t) C.gw_status {
	return withHandle(message, programs, handle, func(program *server.Program) error {
		rank, known := program.Rank()
		if !known && out != nil {
			return errPending
		}
		return put("rank", out, C.int32_t(rank))
	})
}

//export go_server_close
func go_server_close(message *C.char, handle C.gw_server) C.gw_status {
	return guard(message, func() error {
		program, err := programs.remove(uint64(handle))
		if err != nil {
			return err
		}
		return program.Close()
	})
}

//export go_send_command
func go_send_command(message *C.char, handle C.gw_store, to, head C.int32_t, data unsafe.Pointer, size C.size_t, request *C.gw_request) C.gw_status {
	return begin(message, handle, request, func(store *worker.Store) (*worker.Command, error) {
		body, err := borrowBytes("body", data, size)
		if err != nil {
			return nil, err
		}
		return store.SendCommand(int(to), int32(head), body)
	})
}

//export go_command_reply
func go_command_reply(message *C.char, request C.gw_request, from C.int32_t, out unsafe.Pointer, capacity C.size_t, size *C.size_t) C.gw_status {
	return withHandle(message, requests, request, func(work node.Waitable) error {
		command, isCommand := work.(*worker.Command)
		if !isCommand {
			return status.Errorf(status.Argument, "request %d is not a command", request)
		}
		reply, err := command.Reply(int(from))
		if err != nil {
			return err
		}
		room, err := borrowBytes("reply", out, min(capacity, C.size_t(len(reply))))
		copy(room, reply)
		if size != nil {
			*size = C.size_t(len(reply))
		}
		return err
	})
}

// Command capi is libgradwire.so: the Go side of include/gradwire.h. shim.c defines each gw_ function,
// which calls the go_ export of the same name.
package main

// #cgo CFLAGS: -I${SRCDIR}/../include
// #include "shim.h"
import "C"

import (
	"encoding/json"
	"strings"
	"unsafe"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/transport/rdma"
	"github.com/gradwire/gradwire/core/wire"
)

func main() {}

var errPending = status.Errorf(status.Pending, "")

// guard runs an export's body. It turns an error or a panic into a status, and the text into the thread's message.
func guard(message *C.char, body func() error) (code C.gw_status) {
	defer func() {
		if value := recover(); value != nil {
			code = report(message, status.Recovered(value))
		}
	}()
	return report(message, body())
}

// withHandle is guard for an export that takes one of a table's handles.
func withHandle[T any](message *C.char, table *handleTable[T], handle C.uint64_t, body func(T) error) C.gw_status {
	return guard(message, func() error {
		value, err := table.get(uint64(handle))
		if err != nil {
			return err
		}
		return body(value)
	})
}

func report(message *C.char, err error) C.gw_status {
	code := status.CodeOf(err)
	if code == status.PeerLost {
		reportPeerLoss()
	}
	if code > status.Pending {
		text := err.Error()
		text = strings.ToValidUTF8(text[:min(len(text), C.GO_MESSAGE_BYTES-1)], "")
		_ = putText(strings.ReplaceAll(text, "\x00", " "), message, C.GO_MESSAGE_BYTES, nil)
	}
	return C.gw_status(code)
}

func null(name string) error { return status.Errorf(status.Argument, "%s is NULL", name) }

// put writes a result through the caller's pointer.
func put[T any](name string, out *T, value T) error {
	if out == nil {
		return null(name)
	}
	*out = value
	return nil
}

func putText(text string, out *C.char, capacity C.size_t, length *C.size_t) error {
	if length != nil {
		*length = C.size_t(len(text))
	}
	if capacity == 0 {
		return nil
	}
	if out == nil {
		return null("text")
	}
	room := unsafe.Slice((*byte)(unsafe.Pointer(out)), min(capacity, C.size_t(len(text)+1)))
	room[copy(room[:len(room)-1], text)] = 0
	return nil
}

func putJSON(value any, out *C.char, capacity C.size_t, length *C.size_t) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return putText(string(encoded), out, capacity, length)
}

//export go_build_info
func go_build_info(message, text *C.char, capacity C.size_t, length *C.size_t) C.gw_status {
	return guard(message, func() error {
		return putJSON(map[string]any{
			"version": core.Version, "protocol": wire.Protocol, "kernels": reduce.Kernels(),
			"rdma": rdma.Inspect(getenv("GRADWIRE_RDMA_DEVICE")),
		}, text, capacity, length)
	})
}

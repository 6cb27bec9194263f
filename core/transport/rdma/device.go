//go:build rdma

package rdma

// #cgo LDFLAGS: -ldl
// #include "verbs.h"
import "C"

import (
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
)

const built = true

var load = sync.OnceValue(func() error {
	runtime.LockOSThread() // the complaint belongs to the thread
	defer runtime.UnlockOSThread()
	if complaint := C.verbs_load(); complaint != nil {
		return fmt.Errorf("cannot load libibverbs (%s); install rdma-core, or libibverbs1 and ibverbs-providers", C.GoString(complaint))
	}
	return nil
})

// eachDevice visits the devices that libibverbs has a driver for, and that this process may open.
func eachDevice(visit func(name string, device *C.struct_ibv_device)) error {
	if err := load(); err != nil {
		return err
	}
	var count C.int
	list, err := C.verbs_list(&count)
	if list == nil {
		return fmt.Errorf("libibverbs cannot list the devices (%w); load the kernel module ib_uverbs", err)
	}
	defer C.verbs_free_list(list)
	for _, device := range unsafe.Slice(list, count) {
		if unix.Access("/dev/infiniband/"+C.GoString(&device.dev_name[0]), unix.R_OK|unix.W_OK) == nil {
			visit(C.GoString(&device.name[0]), device)
		}
	}
	return nil
}

func accessibleDevices() (names []string, err error) {
	err = eachDevice(func(name string, _ *C.struct_ibv_device) { names = append(names, name) })
	return names, err
}

// A device is slow to open, so it stays open for all the links of the process.
var (
	contextsMutex sync.Mutex
	contexts      = map[string]*C.struct_ibv_context{}
)

func openDevice(wanted string) (*C.struct_ibv_context, error) {
	contextsMutex.Lock()
	defer contextsMutex.Unlock()
	context := contexts[wanted]
	if context != nil {
		return context, nil
	}
	if err := load(); err != nil {
		return nil, err
	}
	// Without this, a fork can move the pages of the driver's queues away from under the device.
	if err := errno(C.verbs_fork_init()); err != nil {
		return nil, fmt.Errorf("cannot make libibverbs safe to fork (%w), as when another library has used it first; set RDMAV_FORK_SAFE=1", err)
	}
	var cause error = unix.ENODEV
	err := eachDevice(func(name string, device *C.struct_ibv_device) {
		if name == wanted {
			context, cause = C.verbs_open(device)
		}
	})
	if err != nil {
		return nil, err
	}
	if context == nil {
		return nil, fmt.Errorf("cannot open %s: %w", wanted, cause)
	}
	forkguard.Add(int(context.cmd_fd))
	forkguard.Add(int(context.async_fd))
	contexts[wanted] = context
	return context, nil
}

func errno(code C.int) error {
	if code == 0 {
		return nil
	}
	return unix.Errno(code)
}

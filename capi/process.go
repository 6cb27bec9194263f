package main

// #include "shim.h"
import "C"

import (
	"unsafe"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/kvstore"
)

var process = kvstore.NewProcess()

// guardedProcess is process, for a caller that is about to open descriptors.
func guardedProcess() *core.Process {
	C.shim_guard_process(C.uintptr_t(uintptr(unsafe.Pointer(&forkguard.Table))), C.size_t(len(forkguard.Table)))
	return process
}

func resolveRole(role config.Role, given *C.gw_options) (config.Config, error) {
	options, err := readOptions(given)
	if err != nil {
		return config.Config{}, err
	}
	options.Role = role
	return config.Resolve(options.Arguments, getenv)
}

//export go_run_scheduler
func go_run_scheduler(message *C.char, given *C.gw_options, request *C.gw_request) C.gw_status {
	return guard(message, func() error {
		settings, err := resolveRole(config.Scheduler, given)
		if err != nil {
			return err
		}
		guardedProcess()
		task, err := core.RunScheduler(settings)
		if err != nil {
			return err
		}
		return hand(task, request)
	})
}

//export go_run_server
func go_run_server(message *C.char, given *C.gw_options, request *C.gw_request) C.gw_status {
	return guard(message, func() error {
		settings, err := resolveRole(config.Server, given)
		if err != nil {
			return err
		}
		node, err := guardedProcess().RunServer(settings)
		if err != nil {
			return err
		}
		return hand(node.Done, request)
	})
}

//export go_shutdown
func go_shutdown(message *C.char, request *C.gw_request) C.gw_status {
	return guard(message, func() error { return hand(process.Shutdown(), request) })
}

//export go_quiesce
func go_quiesce(message *C.char, flush C.int32_t) C.gw_status {
	return guard(message, func() error {
		process.Quiesce(flush != 0)
		return nil
	})
}

//export go_exit
func go_exit(message *C.char, exitStatus C.int) C.gw_status {
	return guard(message, func() error {
		if exitStatus != 0 {
			process.Quiesce(false)
			return nil
		}
		return hand(process.Shutdown(), nil)
	})
}

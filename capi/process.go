package main

// #include "shim.h"
import "C"

import (
	"unsafe"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

var process = newProcess()

func newProcess() *node.Process {
	made := worker.NewProcess()
	made.Dropped = reportDropped
	return made
}

// guardedProcess is process, for a caller that is about to open descriptors.
func guardedProcess() *node.Process {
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

var roleBits = map[config.Role]C.int32_t{config.Worker: C.GW_ROLE_WORKER, config.Server: C.GW_ROLE_SERVER, config.Scheduler: C.GW_ROLE_SCHEDULER}

//export go_role
func go_role(message *C.char, out *C.int32_t) C.gw_status {
	return guard(message, func() error {
		role, err := config.RoleOf(getenv)
		if err != nil {
			return err
		}
		return put("role", out, roleBits[role])
	})
}

//export go_num_dead_nodes
func go_num_dead_nodes(message *C.char, handle C.gw_store, roles C.int32_t, out *C.int32_t) C.gw_status {
	return withStore(message, handle, func(store *worker.Store) error {
		count, unknown := 0, roles
		for role, bit := range roleBits {
			unknown &^= bit
			if roles&bit != 0 {
				count += store.Node.DeadNodes(role)
			}
		}
		if unknown != 0 {
			return status.Errorf(status.Argument, "%d is not a mask of roles", roles)
		}
		return put("count", out, C.int32_t(count))
	})
}

//export go_run_scheduler
func go_run_scheduler(message *C.char, given *C.gw_options, request *C.gw_request) C.gw_status {
	return guard(message, func() error {
		settings, err := resolveRole(config.Scheduler, given)
		if err != nil {
			return err
		}
		guardedProcess()
		task, err := node.RunScheduler(settings)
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
		node, err := guardedProcess().RunServer(settings, nil)
		if err != nil {
			return err
		}
		return hand(node.Done, request)
	})
}

//export go_drain
func go_drain(message *C.char) C.gw_status {
	return guard(message, func() error {
		process.Drain()
		return nil
	})
}

//export go_shutdown
func go_shutdown(message *C.char, request *C.gw_request) C.gw_status {
	return guard(message, func() error { return hand(process.Shutdown(), request) })
}

//export go_quiesce
func go_quiesce(message *C.char, flush C.int32_t) C.gw_status {
	return guard(message, func() error {
		stopReaders()
		process.Quiesce(flush != 0)
		return nil
	})
}

//export go_exit
func go_exit(message *C.char, exitStatus C.int) C.gw_status {
	return guard(message, func() error {
		stopReaders()
		if exitStatus != 0 {
			process.Quiesce(false)
			return nil
		}
		return hand(process.Shutdown(), nil)
	})
}

package main

// #include "shim.h"
import "C"

import (
	"strings"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// collectiveCall is a call with the memory of its shapes. One that ends while its caller waits is used again, so that
// a blocking collective allocates nothing.
type collectiveCall struct {
	collective.Call
	extents []int64
}

var collectiveCalls = sync.Pool{New: func() any { return new(collectiveCall) }}

func (c *collectiveCall) read(args *C.gw_collective_args) (err error) {
	if _, err := arrayOf("args", args, 1); err != nil {
		return err
	}
	if args.kind < 0 || args.kind > 255 {
		return status.Errorf(status.Argument, "unknown kind of collective, %d", args.kind)
	}
	c.Kind = collective.Kind(args.kind)
	c.Op = reduce.Op(min(uint32(args.op), 255))
	c.Root = int(args.root)
	c.Priority = int32(args.priority)
	if args.name == nil {
		c.Name = ""
	} else if name := borrowString(args.name, collective.MaxNameBytes); name != c.Name {
		c.Name = strings.Clone(name)
	}
	if c.Inputs, c.extents, err = appendTensors(c.Inputs[:0], c.extents[:0], "inputs", args.inputs, args.num_inputs); err != nil {
		return err
	}
	c.Outputs, c.extents, err = appendTensors(c.Outputs[:0], c.extents, "outputs", args.outputs, args.num_outputs)
	return err
}

func (c *collectiveCall) isMessage() bool {
	return c.Kind == collective.Send || c.Kind == collective.Receive
}

func (c *collectiveCall) start(store *worker.Store) (node.Waitable, error) {
	if c.isMessage() {
		return store.Message(&c.Call)
	}
	return store.Collective(&c.Call)
}

// run is start for a caller that will wait. The work is nil if the call has already succeeded.
func (c *collectiveCall) run(store *worker.Store) (node.Waitable, error) {
	if c.isMessage() {
		return store.Message(&c.Call)
	}
	request, err := store.RunCollective(&c.Call)
	if request == nil {
		return nil, err
	}
	return request, err
}

// runCollective begins a call and waits for up to timeout. If that passes, it gives the caller a handle.
func runCollective(store *worker.Store, args *C.gw_collective_args, timeout time.Duration, request *C.gw_request) error {
	call := collectiveCalls.Get().(*collectiveCall)
	if err := call.read(args); err != nil {
		return err
	}
	work, err := call.run(store)
	if err != nil {
		return err
	}
	if work == nil {
		collectiveCalls.Put(call)
		return nil
	}
	if !work.Wait(timeout) {
		*request = C.gw_request(requests.add(work))
		return errPending
	}
	if err := work.Result(); err != nil {
		return err
	}
	if ended, isRequest := work.(*node.Request); isRequest && collective.Recycle(ended) {
		collectiveCalls.Put(call)
	}
	return nil
}

//export go_collective
func go_collective(message *C.char, handle C.gw_store, args *C.gw_collective_args, request *C.gw_request) C.gw_status {
	if request == nil {
		return withStore(message, handle, func(store *worker.Store) error { return runCollective(store, args, loop.Forever, nil) })
	}
	return begin(message, handle, request, func(store *worker.Store) (node.Waitable, error) {
		call := new(collectiveCall)
		if err := call.read(args); err != nil {
			return nil, err
		}
		return call.start(store)
	})
}

//export go_collective_wait
func go_collective_wait(message *C.char, handle C.gw_store, args *C.gw_collective_args, seconds C.double, request *C.gw_request) C.gw_status {
	if request != nil {
		*request = 0
	}
	return withStore(message, handle, func(store *worker.Store) error {
		if request == nil {
			return null("request")
		}
		timeout, err := duration(seconds)
		if err != nil {
			return err
		}
		return runCollective(store, args, timeout, request)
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

package main

// #include "shim.h"
import "C"

import (
	"math"
	"time"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
)

var (
	requests = newTable[node.Waitable]("request")
	queues   = newTable[*fifo.Blocking[uint64]]("queue")
)

// hand gives the caller a handle to work that has begun, or waits for the work if it asked for none.
func hand(work node.Waitable, request *C.gw_request) error {
	if request == nil {
		work.Wait(loop.Forever)
		return work.Result()
	}
	*request = C.gw_request(requests.add(work))
	return nil
}

func duration(seconds C.double) (time.Duration, error) {
	switch {
	case math.IsNaN(float64(seconds)):
		return 0, status.Errorf(status.Argument, "the timeout is not a number")
	case seconds < 0 || seconds > math.MaxInt32:
		return loop.Forever, nil
	}
	return time.Duration(float64(seconds) * float64(time.Second)), nil
}

//export go_wait
func go_wait(message *C.char, request C.gw_request, seconds C.double) C.gw_status {
	return withHandle(message, requests, request, func(work node.Waitable) error {
		timeout, err := duration(seconds)
		if err != nil {
			return err
		}
		if !work.Wait(timeout) {
			return errPending
		}
		return work.Result()
	})
}

//export go_cancel
func go_cancel(message *C.char, request C.gw_request) C.gw_status {
	return withHandle(message, requests, request, func(work node.Waitable) error {
		work.Cancel()
		return nil
	})
}

//export go_release
func go_release(message *C.char, request C.gw_request) C.gw_status {
	return guard(message, func() error {
		_, err := requests.remove(uint64(request))
		return err
	})
}

//export go_queue_create
func go_queue_create(message *C.char, queue *C.gw_queue) C.gw_status {
	return guard(message, func() error {
		if queue == nil {
			return null("queue")
		}
		*queue = C.gw_queue(queues.add(fifo.NewBlocking[uint64]()))
		return nil
	})
}

//export go_queue_destroy
func go_queue_destroy(message *C.char, queue C.gw_queue) C.gw_status {
	return guard(message, func() error {
		completed, err := queues.remove(uint64(queue))
		if err == nil {
			completed.Close()
		}
		return err
	})
}

//export go_queue_watch
func go_queue_watch(message *C.char, queue C.gw_queue, request C.gw_request) C.gw_status {
	return withHandle(message, queues, queue, func(completed *fifo.Blocking[uint64]) error {
		work, err := requests.get(uint64(request))
		if err == nil {
			work.Watch(func() { completed.Push(uint64(request)) })
		}
		return err
	})
}

//export go_queue_next
func go_queue_next(message *C.char, queue C.gw_queue, seconds C.double, request *C.gw_request) C.gw_status {
	return withHandle(message, queues, queue, func(completed *fifo.Blocking[uint64]) error {
		timeout, err := duration(seconds)
		if err != nil {
			return err
		}
		if request == nil {
			return null("request")
		}
		handle, found := completed.Pop(timeout)
		switch {
		case found:
			*request = C.gw_request(handle)
			return nil
		case completed.Closed():
			return status.Errorf(status.Cancelled, "the queue was destroyed")
		}
		return errPending
	})
}

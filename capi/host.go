package main

// #cgo LDFLAGS: -Wl,--wrap=sigaction -Wl,--wrap=pthread_create
// #include "host.h"
import "C"

import (
	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/signals"
)

// A thread that has left Go keeps its place until the monitor takes it, which host.c lets be late. With places to
// spare, the next thread to call need not wait for that.
const fewestThreads = 8

func init() {
	host.AllowThreads(fewestThreads)
	signals.Deliver = func() { C.host_deliver_signals() }
	C.host_runtime_started()
}

package main

import (
	"os"
	"strings"
	"sync"
	"syscall"
)

// reportPeerLoss tells `gradwire launch` that a call has failed for a lost peer. If this process then fails, the
// launcher blames another. python/gradwire/_binding/launcher_status.py has the other reports on this pipe.
var reportPeerLoss = sync.OnceFunc(func() {
	path, pipeName, _ := strings.Cut(getenv("GRADWIRE_LAUNCHER_PIPE"), " ")
	// Inside a container, the path may lead to another process's file.
	if target, err := os.Readlink(path); err != nil || target != pipeName {
		return
	}
	if pipe, err := syscall.Open(path, syscall.O_WRONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0); err == nil {
		_, _ = syscall.Write(pipe, []byte("L"))
		_ = syscall.Close(pipe)
	}
})

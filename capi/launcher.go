package main

import (
	"os"
	"strings"
	"sync"
	"syscall"
)

// reportPeerLoss tells `gradwire launch` that a call has failed for a lost peer. If this process then fails, the
// launcher blames another.
var reportPeerLoss = sync.OnceFunc(func() { tellLauncher("L") })

// reportDropped lets the launcher end a program that hangs, even if its job finishes before the next survey.
func reportDropped() { tellLauncher("D") }

// tellLauncher writes one of the reports that python/gradwire/_binding/launcher_status.py lists.
func tellLauncher(report string) {
	path, pipeName, _ := strings.Cut(getenv("GRADWIRE_LAUNCHER_PIPE"), " ")
	// Inside a container, the path may lead to another process's file.
	if target, err := os.Readlink(path); err != nil || target != pipeName {
		return
	}
	if pipe, err := syscall.Open(path, syscall.O_WRONLY|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0); err == nil {
		_, _ = syscall.Write(pipe, []byte(report))
		_ = syscall.Close(pipe)
	}
}

// Package forkguard records the library's open descriptors where a forked child can find them.
//
// A child that kept its copies of our sockets would hide its parent's death from every peer. The
// child cannot enter Go, so the C shim's fork handler reads Table and closes each marked descriptor.
package forkguard

import (
	"io"
	"sync"
	"sync/atomic"
	"syscall"
)

// Table has one bit for each descriptor. It is a global, so its address never changes.
var Table [1 << 20 / 32]atomic.Uint32

// Add marks an open descriptor.
func Add(descriptor int) {
	if word := descriptor / 32; word < len(Table) {
		Table[word].Or(1 << (descriptor % 32))
	}
}

func remove(descriptor int) {
	if word := descriptor / 32; word < len(Table) {
		Table[word].And(^uint32(1 << (descriptor % 32)))
	}
}

// Close unmarks a descriptor, then closes it. In the other order, a child could close whatever reused the number.
func Close(descriptor int) {
	remove(descriptor)
	_ = syscall.Close(descriptor)
}

// File is a connection, listener or file of the standard library.
type File interface {
	io.Closer
	syscall.Conn
}

// Track marks a file's descriptor. The returned function unmarks and closes it, and may be called twice.
func Track(file File) (closeFile func()) {
	descriptor := -1
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(number uintptr) {
			descriptor = int(number)
			Add(descriptor)
		})
	}
	return sync.OnceFunc(func() {
		if descriptor >= 0 {
			remove(descriptor)
		}
		_ = file.Close()
	})
}

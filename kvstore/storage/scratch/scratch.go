// Package scratch makes the files that hold a table's cold rows.
//
// A file never has a name. So no other user can open it, and the kernel frees it when the process ends, however that happens.
package scratch

import (
	"cmp"
	"errors"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/status"
)

// File may be read and written by several goroutines at once. Only one may Grow or Close it.
type File struct {
	descriptor int
	folder     string
	bytes      int64
	// blocking is set once the file system has shown that it cannot try a read without waiting.
	blocking atomic.Bool
}

// Create makes an empty file, and the folder if that is missing.
func Create(folder string) (*File, error) {
	if folder == "" {
		return nil, status.Errorf(status.Config, "a table with max_memory needs a folder for its other rows; "+
			"set GRADWIRE_STORAGE for every server, as `gradwire launch --storage DIR` does")
	}
	descriptor, err := open(folder)
	if err != nil {
		return nil, status.Errorf(status.Config, "cannot make a file in GRADWIRE_STORAGE=%s: %v; name a writable folder on a local disk", folder, err)
	}
	forkguard.Add(descriptor)
	// Rows that lie together are seldom wanted together.
	_ = unix.Fadvise(descriptor, 0, 0, unix.FADV_RANDOM)
	return &File{descriptor: descriptor, folder: folder}, nil
}

func open(folder string) (int, error) {
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return 0, err
	}
	descriptor, err := unix.Open(folder, unix.O_TMPFILE|unix.O_EXCL|unix.O_RDWR|unix.O_CLOEXEC|unix.O_NOATIME, 0o600)
	if !errors.Is(err, unix.EOPNOTSUPP) {
		return descriptor, err
	}
	// On such a file system the name lasts only while the file is empty.
	named, err := os.CreateTemp(folder, "gradwire-")
	if err != nil {
		return 0, err
	}
	defer func() { _ = named.Close() }()
	if err := os.Remove(named.Name()); err != nil {
		return 0, err
	}
	return unix.FcntlInt(named.Fd(), unix.F_DUPFD_CLOEXEC, 0)
}

// Grow reserves the disk's blocks up to a size, where the file system can, so that writes there find room.
func (f *File) Grow(bytes int64) error {
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(f.descriptor, 0, f.bytes, bytes-f.bytes)
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = unix.Ftruncate(f.descriptor, bytes)
	}
	if err != nil {
		_ = unix.Ftruncate(f.descriptor, f.bytes) // The attempt may have taken all that was free.
		return f.unwritable(err)
	}
	f.bytes = bytes
	return nil
}

func (f *File) unwritable(cause error) error {
	return status.Errorf(status.Resource, "the disk of GRADWIRE_STORAGE=%s takes no more rows: %v; free some space there, or delete rows", f.folder, cause)
}

// Write writes all of data.
func (f *File) Write(offset int64, data []byte) error {
	for len(data) > 0 {
		written, err := unix.Pwrite(f.descriptor, data, offset)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return f.unwritable(err)
		}
		data = data[written:]
		offset += int64(written)
	}
	return nil
}

type span struct {
	offset int64
	data   []byte
}

// Read fills into with an equal part from each offset. Each costs a system call, so many are shared between threads.
func (f *File) Read(offsets []int64, into []byte) error {
	const mostThreads, leastShare = 4, 200
	threads := min(mostThreads, runtime.NumCPU(), len(offsets)/leastShare)
	if threads < 2 {
		return f.readShare(offsets, into)
	}
	size, outcomes := len(into)/len(offsets), make(chan error, threads)
	readShare := func(thread int) {
		first, end := thread*len(offsets)/threads, (thread+1)*len(offsets)/threads
		outcomes <- f.readShare(offsets[first:end], into[first*size:end*size])
	}
	for thread := 1; thread < threads; thread++ {
		status.Go(func(err error) { outcomes <- err }, func() { readShare(thread) })
	}
	readShare(0)
	var failure error
	for range threads {
		failure = cmp.Or(failure, <-outcomes)
	}
	return failure
}

// readShare asks the disk for all that is not cached before it waits for any, so one thread keeps a deep queue.
func (f *File) readShare(offsets []int64, into []byte) error {
	var slow []span
	size := len(into) / max(1, len(offsets))
	for first := 0; first < len(offsets); {
		end := first + 1
		for end < len(offsets) && offsets[end] == offsets[end-1]+int64(size) {
			end++
		}
		run := span{offsets[first], into[first*size : end*size]}
		if !f.readCached(run) {
			_ = unix.Fadvise(f.descriptor, run.offset, int64(len(run.data)), unix.FADV_WILLNEED)
			slow = append(slow, run)
		}
		first = end
	}
	for _, run := range slow {
		if err := f.read(run); err != nil {
			return status.Errorf(status.Resource, "cannot read rows back from GRADWIRE_STORAGE=%s: %v; check that disk, and resume from a checkpoint", f.folder, err)
		}
	}
	return nil
}

// readCached never waits, so it need not tell Go's scheduler of the call.
func (f *File) readCached(run span) bool {
	if f.blocking.Load() {
		return false
	}
	vector := unix.Iovec{Base: &run.data[0]}
	vector.SetLen(len(run.data))
	read, _, errno := unix.RawSyscall6(unix.SYS_PREADV2, uintptr(f.descriptor), uintptr(unsafe.Pointer(&vector)), 1, uintptr(run.offset), 0, unix.RWF_NOWAIT)
	if errno == unix.EOPNOTSUPP || errno == unix.ENOSYS {
		f.blocking.Store(true)
	}
	return errno == 0 && int(read) == len(run.data)
}

func (f *File) read(run span) error {
	for len(run.data) > 0 {
		read, err := unix.Pread(f.descriptor, run.data, run.offset)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case read == 0:
			return io.ErrUnexpectedEOF
		}
		run = span{run.offset + int64(read), run.data[read:]}
	}
	return nil
}

// Close frees the file's space.
func (f *File) Close() { forkguard.Close(f.descriptor) }

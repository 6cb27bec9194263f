// Package scratch keeps what a table has on disk: its rows in a File, and their ids in an Index.
//
// A file never has a name. So no other user can open it, and the kernel frees it when the process ends, however that happens.
package scratch

import (
	"cmp"
	"errors"
	"io"
	"iter"
	"os"
	"runtime"
	"slices"
	"sync"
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
	reserved   int64
	// written is the end of the furthest write that has begun. The mutex keeps Grow from cutting the file short of that.
	mutex   sync.Mutex
	written int64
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
	f.mutex.Lock()
	defer f.mutex.Unlock()
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Fallocate(f.descriptor, 0, f.reserved, bytes-f.reserved)
	}
	if errors.Is(err, unix.EOPNOTSUPP) {
		err = unix.Ftruncate(f.descriptor, max(bytes, f.written))
	}
	if err != nil {
		_ = unix.Ftruncate(f.descriptor, max(f.reserved, f.written)) // The attempt may have taken all that was free.
		return unwritable(f.folder, err)
	}
	f.reserved = bytes
	return nil
}

func unwritable(folder string, cause error) error {
	return status.Errorf(status.Resource, "the disk of GRADWIRE_STORAGE=%s takes no more rows: %v; free some space there", folder, cause)
}

func unreadable(folder string, cause error) error {
	return status.Errorf(status.Resource, "cannot read rows back from GRADWIRE_STORAGE=%s: %v; check that disk, and resume from a checkpoint", folder, cause)
}

type span struct {
	offset int64
	data   []byte
}

// runs gives each offset an equal part of data, and joins the parts that follow each other in the file.
func runs(offsets []int64, data []byte) iter.Seq[span] {
	return func(yield func(span) bool) {
		size := len(data) / max(1, len(offsets))
		for first, end := 0, 1; first < len(offsets); end++ {
			if end < len(offsets) && offsets[end] == offsets[end-1]+int64(size) {
				continue
			}
			if !yield(span{offsets[first], data[first*size : end*size]}) {
				return
			}
			first = end
		}
	}
}

// inShares divides count items, each of which may wait for the disk, between a few threads.
func inShares(count int, work func(first, end int) error) error {
	const mostThreads, leastShare = 4, 200
	threads := min(mostThreads, runtime.NumCPU(), count/leastShare)
	if threads < 2 {
		return work(0, count)
	}
	outcomes := make(chan error, threads)
	share := func(thread int) { outcomes <- work(thread*count/threads, (thread+1)*count/threads) }
	for thread := 1; thread < threads; thread++ {
		status.Go(func(err error) { outcomes <- err }, func() { share(thread) })
	}
	share(0)
	var failure error
	for range threads {
		failure = cmp.Or(failure, <-outcomes)
	}
	return failure
}

// Write puts an equal part of data at each offset, whether or not Grow has reserved that.
func (f *File) Write(offsets []int64, data []byte) error {
	f.mutex.Lock()
	f.written = max(f.written, slices.Max(offsets)+int64(len(data)/len(offsets)))
	f.mutex.Unlock()
	for run := range runs(offsets, data) {
		if err := f.move(writeSome, run); err != nil {
			return unwritable(f.folder, err)
		}
	}
	return nil
}

// writeSome keeps the page cache's folios small. A write makes one of its own size, and ext4 then goes through all
// of that folio's blocks whenever a row in it is written.
func writeSome(descriptor int, data []byte, offset int64) (int, error) {
	const mostBytes = 32 << 10
	return unix.Pwrite(descriptor, data[:min(int64(len(data)), mostBytes-offset%mostBytes)], offset)
}

// Read fills into with an equal part from each offset.
func (f *File) Read(offsets []int64, into []byte) error {
	if err := f.read(offsets, into); err != nil {
		return unreadable(f.folder, err)
	}
	return nil
}

// ReadFrom is Read for any open file. Its error is the system's.
func ReadFrom(file *os.File, offsets []int64, into []byte) error {
	defer runtime.KeepAlive(file)
	return (&File{descriptor: int(file.Fd())}).read(offsets, into)
}

func (f *File) read(offsets []int64, into []byte) error {
	size := len(into) / max(1, len(offsets))
	return inShares(len(offsets), func(first, end int) error { return f.readShare(offsets[first:end], into[first*size:end*size]) })
}

// readShare asks the disk for all that is not cached before it waits for any, so one thread keeps a deep queue.
func (f *File) readShare(offsets []int64, into []byte) error {
	var slow []span
	for run := range runs(offsets, into) {
		if !f.readCached(run) {
			_ = unix.Fadvise(f.descriptor, run.offset, int64(len(run.data)), unix.FADV_WILLNEED)
			slow = append(slow, run)
		}
	}
	for _, run := range slow {
		if err := f.move(unix.Pread, run); err != nil {
			return err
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

// move repeats a read or a write until all of a run is done.
func (f *File) move(call func(descriptor int, data []byte, offset int64) (int, error), run span) error {
	for len(run.data) > 0 {
		moved, err := call(f.descriptor, run.data, run.offset)
		switch {
		case errors.Is(err, unix.EINTR):
			continue
		case err != nil:
			return err
		case moved == 0:
			return io.ErrUnexpectedEOF
		}
		run = span{run.offset + int64(moved), run.data[moved:]}
	}
	return nil
}

// Map gives zeroed memory that the kernel may move to a file in folder. buffer.Unmap frees both.
func Map(folder string, bytes int) ([]byte, error) {
	file, err := Create(folder)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if err := file.Grow(int64(bytes)); err != nil {
		return nil, err
	}
	memory, err := unix.Mmap(file.descriptor, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, unwritable(folder, err)
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK)
	return memory, nil
}

// Close frees the file's space.
func (f *File) Close() { forkguard.Close(f.descriptor) }

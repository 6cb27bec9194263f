package trace

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
)

const (
	jobNameBytes = 8
	lockRetry    = 2 * time.Millisecond
	closing      = "]\n"
)

// lockAttempts are counted, not timed, so that a process that was itself suspended does not give up on waking.
var lockAttempts = int(5 * time.Second / lockRetry)

// sharedFile is a JSON array with one event a line. Each line begins with "[" or ",", and the last is "]".
type sharedFile struct {
	*os.File
	close func()
	// ownPath is for a node that cannot share the job's file.
	ownPath string
	alone   bool
}

func openShared(folder string, identity Identity) (*sharedFile, error) {
	stem := filepath.Join(folder, fmt.Sprintf("gradwire-%x", identity.Job[:min(len(identity.Job), jobNameBytes)]))
	f := &sharedFile{close: func() {}, ownPath: fmt.Sprintf("%s-%d.json", stem, identity.Process)}
	return f, f.open(stem + ".json")
}

func (f *sharedFile) open(path string) error {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o666)
	if err == nil {
		f.close()
		// A forked child that kept the descriptor would keep the lock of a parent that was killed.
		f.File, f.close = file, forkguard.Track(file)
	}
	return err
}

func (f *sharedFile) goAlone() error {
	f.alone = true
	return f.open(f.ownPath)
}

// lock holds off other threads as well as other processes, and the kernel undoes it if this process dies.
// It fails if the holder is frozen, or the file system has no locks.
func (f *sharedFile) lock() error {
	if f.alone {
		return nil
	}
	for range lockAttempts {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, unix.EINTR) {
			return err
		}
		time.Sleep(lockRetry)
	}
	return errors.New("another process has held the lock for too long")
}

func (f *sharedFile) unlock() { _ = unix.Flock(int(f.Fd()), unix.LOCK_UN) }

// append writes lines over the closing bracket, or over a line that a killed writer tore. If it fails, as on a full
// disk, it takes them back. It needs the lock.
func (f *sharedFile) append(lines []byte) error {
	end, err := f.endOfEvents()
	if err != nil {
		return err
	}
	withoutLines := closing
	if end == 0 {
		lines[0], withoutLines = '[', "["+closing
	}
	if err = f.replaceFrom(end, append(lines, closing...)); err != nil {
		_ = f.replaceFrom(end, []byte(withoutLines))
	}
	return err
}

// replaceFrom cuts first, so that whenever it is interrupted, the file is whole lines and at most one torn.
func (f *sharedFile) replaceFrom(offset int64, data []byte) error {
	if err := f.Truncate(offset); err != nil {
		return err
	}
	_, err := f.WriteAt(data, offset)
	return err
}

// endOfEvents is the offset after the last whole event. JSON's strings hold no newline, so none can pass for one.
func (f *sharedFile) endOfEvents() (int64, error) {
	info, err := f.Stat()
	if err != nil {
		return 0, err
	}
	var block [4096]byte
	// Blocks overlap by a byte, since the mark has two.
	for end := info.Size(); end > 1; end -= int64(len(block)) - 1 {
		start := max(0, end-int64(len(block)))
		tail := block[:end-start]
		if _, err := f.ReadAt(tail, start); err != nil {
			return 0, err
		}
		if at := bytes.LastIndex(tail, []byte("}\n")); at >= 0 {
			return start + int64(at) + 2, nil
		}
	}
	return 0, nil
}

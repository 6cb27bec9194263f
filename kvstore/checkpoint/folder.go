package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	manifestName = "gradwire-checkpoint.json"
	lockName     = ".gradwire-lock"

	lockRetry = 20 * time.Millisecond
)

// folder is a directory's path, as the user gave it.
type folder string

// path does not clean, as filepath.Join does: that would change where "link/.." leads.
func (f folder) path(name string) string { return strings.TrimSuffix(string(f), "/") + "/" + name }

// create makes the folder and its missing parents, and syncs each into its own parent.
func (f folder) create() error {
	_, err := os.Stat(string(f))
	if !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	above, _ := filepath.Split(strings.TrimRight(string(f), "/"))
	parent := folder(".")
	if above != "" {
		parent = folder(above)
		if err := parent.create(); err != nil {
			return err
		}
	}
	if err := os.Mkdir(string(f), 0o777); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return parent.sync()
}

// sync makes the folder's list of names durable, on file systems that can.
func (f folder) sync() error {
	directory, err := os.Open(string(f))
	if err != nil {
		return err
	}
	defer directory.Close()
	if err := directory.Sync(); !errors.Is(err, unix.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// lock waits for other savers. The kernel frees the lock of one that is killed. On a file system
// without locks it returns at once, and exclusive is false.
func (f folder) lock(ctx context.Context) (unlock func(), exclusive bool, err error) {
	file, err := os.OpenFile(f.path(lockName), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o666)
	if err != nil {
		return nil, false, unwritable(f.path(lockName), err)
	}
	unlock = func() {
		// Closing is not enough if a forked child has a copy of the descriptor.
		_ = unix.Flock(int(file.Fd()), unix.LOCK_UN)
		file.Close()
	}
	for {
		err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, unix.EINTR) {
			return unlock, err == nil, nil
		}
		if err := interrupted(ctx); err != nil {
			file.Close()
			return nil, false, fmt.Errorf("waiting for another save into %q: %w", f, err)
		}
		time.Sleep(lockRetry)
	}
}

// current is the present checkpoint's manifest, or nil. If there is one that this release cannot read, any file might belong to it.
func (f folder) current() (found *manifest, unknown bool) {
	text, err := f.readManifest()
	if err == nil {
		found, err = decodeManifest(text)
	}
	return found, err != nil && !errors.Is(err, fs.ErrNotExist)
}

// others lists the files of saves, apart from the given ones. Only the holder of the lock may remove them.
func (f folder) others(keep []string) (names []string) {
	listing, _ := os.ReadDir(string(f))
	for _, found := range listing {
		if _, role := splitName(found.Name()); role != "" && !slices.Contains(keep, found.Name()) {
			names = append(names, found.Name())
		}
	}
	return names
}

// remove leaves what resists for the next save.
func (f folder) remove(names ...string) {
	for _, name := range names {
		_ = unix.Unlink(f.path(name))
	}
}

// open returns a regular file and its size. It does not wait for a writer if it finds a FIFO.
func (f folder) open(name string) (*os.File, int64, error) {
	file, err := os.OpenFile(f.path(name), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, 0, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = errors.New("it is not a regular file")
	}
	if err != nil {
		file.Close()
		return nil, 0, err
	}
	return file, info.Size(), nil
}

func (f folder) readManifest() ([]byte, error) {
	file, size, err := f.open(manifestName)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if size > maxManifestBytes {
		return nil, fmt.Errorf("it has %d bytes, which is too large for a manifest", size)
	}
	text := make([]byte, size)
	_, err = file.ReadAt(text, 0)
	return text, err
}

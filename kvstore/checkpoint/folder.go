package checkpoint

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The data files of a checkpoint.
const (
	weightsFile = iota
	stateFile
	fileCount
)

const (
	manifestName = "gradwire-checkpoint.json"
	lockName     = ".gradwire-lock"
	draftSuffix  = "manifest.tmp"

	lockRetry = 20 * time.Millisecond
)

var (
	fileSuffixes = [fileCount]string{weightsFile: "weights.safetensors", stateFile: "state.safetensors"}
	// Each save draws a new stem for its files, so it never writes to a file that a manifest names.
	stemPattern = regexp.MustCompile(`^gradwire-[0-9a-f]{16}\.`)
)

func newStem() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // It cannot fail.
	return fmt.Sprintf("gradwire-%x.", id)
}

// suffixOf is what follows the stem, and empty if there is no stem.
func suffixOf(name string) string {
	if stem := stemPattern.FindString(name); stem != "" {
		return name[len(stem):]
	}
	return ""
}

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
		select {
		case <-ctx.Done():
			file.Close()
			return nil, false, fmt.Errorf("waiting for another save into %q: %w", f, interrupted(ctx))
		case <-time.After(lockRetry):
		}
	}
}

// currentFiles names the present checkpoint's data files. If there is a manifest that this
// release cannot read, known is false: then any file might belong to it.
func (f folder) currentFiles() (names []string, known bool) {
	text, err := f.readManifest()
	if err != nil {
		return nil, errors.Is(err, fs.ErrNotExist)
	}
	current, err := decodeManifest(text)
	if err != nil {
		return nil, false
	}
	for _, record := range current.records() {
		names = append(names, record.Name)
	}
	return names, true
}

// sweep removes the files of other saves, and needs the lock. What resists is left for the next.
func (f folder) sweep(keep []string) {
	listing, _ := os.ReadDir(string(f))
	for _, found := range listing {
		suffix := suffixOf(found.Name())
		ours := suffix == draftSuffix || slices.Contains(fileSuffixes[:], suffix)
		if ours && !slices.Contains(keep, found.Name()) {
			f.remove(found.Name())
		}
	}
}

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

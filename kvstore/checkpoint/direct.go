package checkpoint

import (
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/host"
)

// Machine is this host's boot ID.
var Machine = sync.OnceValue(host.Machine)

// Target is a place in a Draft's file, as its Extent gave it to another process.
type Target struct {
	Folder, File string
	// Machine is the draft's. Identity is how that host knows the file.
	Machine, Identity string
	Offset            int64
}

func identityOf(stat *unix.Stat_t) string { return fmt.Sprintf("%d:%d", stat.Dev, stat.Ino) }

// WriteInto writes data for another process's Draft, and returns its checksum. It creates nothing, follows no link in the
// folder, and stays within the file's size. It fails unless the file is the draft's own: a copy, or a file system that
// may lose one of two hosts' writes, will not do.
func WriteInto(to Target, data []byte) (sum uint32, err error) {
	_, role := splitName(to.File)
	if kind := kindOf(role); kind != weightsRole && kind != stateRole || !filepath.IsAbs(to.Folder) {
		return 0, fmt.Errorf("%q in %q is not a checkpoint's file", to.File, to.Folder)
	}
	// NFS keeps to the bytes that were written only if the file is not open for reading.
	file, err := os.OpenFile(folder(to.Folder).path(to.File), os.O_WRONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if err := to.check(file, len(data)); err != nil {
		return 0, err
	}
	err = writeOut(file, data, to.Offset)
	if err == nil && to.Machine != Machine() {
		err = unix.Fdatasync(int(file.Fd())) // The draft's own sync covers only its host.
	}
	return crc32.Checksum(data, castagnoli), err
}

func (t Target) check(file *os.File, bytes int) error {
	var stat unix.Stat_t
	if err := unix.Fstat(int(file.Fd()), &stat); err != nil {
		return err
	}
	same := t.Identity == identityOf(&stat)
	if t.Machine != Machine() {
		// Each host numbers its mounts itself.
		same = host.KeepsWritesOfManyHosts(file) && strings.HasSuffix(t.Identity, fmt.Sprintf(":%d", stat.Ino))
	}
	if !same || stat.Mode&unix.S_IFMT != unix.S_IFREG || t.Offset < 0 || t.Offset > stat.Size-int64(bytes) {
		return fmt.Errorf("%q is not the file that is being saved", file.Name())
	}
	return nil
}

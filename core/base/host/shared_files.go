package host

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// KeepsWritesOfManyHosts reports whether hosts can write different bytes of a file at once. A file system in user space,
// such as one over an object store, may keep only the last host's version.
func KeepsWritesOfManyHosts(file *os.File) bool {
	const lustre, gpfs, beeGFS = 0x0BD00BD0, 0x47504653, 0x19830326
	var system unix.Statfs_t
	return unix.Fstatfs(int(file.Fd()), &system) == nil &&
		slices.Contains([]uint32{unix.NFS_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, lustre, gpfs, beeGFS}, uint32(system.Type))
}

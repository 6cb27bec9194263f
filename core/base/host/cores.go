package host

import (
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Affinity lists the cores that the process may run on, as a hexadecimal digit for each 4, from core 0 up.
func Affinity() string {
	var allowed unix.CPUSet
	digits := make([]byte, 2*unsafe.Sizeof(allowed))
	unknown := unix.SchedGetaffinity(os.Getpid(), &allowed) != nil
	for core := range 4 * len(digits) {
		if allowed.IsSet(core) || unknown && core < runtime.NumCPU() {
			digits[core/4] |= 1 << (core % 4)
		}
	}
	for i, digit := range digits {
		digits[i] = "0123456789abcdef"[digit]
	}
	return strings.TrimRight(string(digits), "0")
}

// Quota is how many cores' time the tightest of the process's cgroups allows, or 0 for no limit, and an ID of that
// cgroup. root is the file system's. The Go runtime also reads the quota, but rounds it up to at least 2 cores.
func Quota(root fs.FS) (cores float64, cgroup string) {
	for folder, version1 := range cgroups(root, "cpu") {
		files := []string{"cpu.max"}
		if version1 {
			files = []string{"cpu.cfs_quota_us", "cpu.cfs_period_us"}
		}
		if limit := readQuota(root, folder, files); limit > 0 && (cores == 0 || limit <= cores) {
			cores, cgroup = limit, folderID(root, folder)
		}
	}
	return cores, cgroup
}

// cgroups yields each folder in which a controller may limit the process, and whether it is of version 1.
func cgroups(root fs.FS, controller string) iter.Seq2[string, bool] {
	return func(yield func(string, bool) bool) {
		memberships, _ := fs.ReadFile(root, "proc/self/cgroup")
		for line := range strings.Lines(string(memberships)) {
			fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
			if len(fields) < 3 || fields[1] != "" && !slices.Contains(strings.Split(fields[1], ","), controller) {
				continue
			}
			mount, version1 := "sys/fs/cgroup", fields[1] != ""
			if version1 {
				mount = path.Join(mount, controller)
			}
			// A parent's limit binds too, and a container may see its own cgroup at the top of the mount.
			for folder := path.Join(mount, fields[2]); strings.HasPrefix(folder, mount); folder = path.Dir(folder) {
				if !yield(folder, version1) {
					return
				}
			}
		}
	}
}

// readQuota divides the two numbers in the files, a time and its period. The result is not positive if there is no limit.
func readQuota(root fs.FS, folder string, files []string) float64 {
	var text []byte
	for _, file := range files {
		content, _ := fs.ReadFile(root, path.Join(folder, file))
		text = append(append(text, content...), ' ')
	}
	var quota, period float64
	if _, err := fmt.Sscan(string(text), &quota, &period); err != nil || period <= 0 {
		return 0
	}
	return quota / period
}

// folderID prefers the inode, since each container has its own names for cgroups.
func folderID(root fs.FS, folder string) string {
	if info, err := fs.Stat(root, folder); err == nil {
		if stat, ok := info.Sys().(*syscall.Stat_t); ok {
			return strconv.FormatUint(stat.Ino, 10)
		}
	}
	return folder
}

var threadsMutex sync.Mutex

// AllowThreads lets at least count goroutines run at once, unless the user has set GOMAXPROCS.
// A goroutine that sleeps in a system call keeps its place for a while, so the default of one for each core is too few.
func AllowThreads(count int) {
	threadsMutex.Lock()
	defer threadsMutex.Unlock()
	if os.Getenv("GOMAXPROCS") == "" && runtime.GOMAXPROCS(0) < count {
		runtime.GOMAXPROCS(count)
	}
}

//go:build rdma

package rdma

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// linkBytes is the memory that one end registers for each rail: two rings, in whole pages. A frame that begins near the end of a
// ring runs on into spare room instead of wrapping. Two such frames are a lap apart, so never there together.
func linkBytes() int {
	page := os.Getpagesize()
	return 2 * ((ringBytes + maxSlotBytes + page - 1) / page * page)
}

// mapRings returns pages that hold nothing else. A forked child does not inherit registered pages,
// so it would crash on any neighbour that shared one.
func mapRings() ([]byte, error) {
	memory, err := unix.Mmap(-1, 0, linkBytes(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("cannot map %d bytes: %w", linkBytes(), err)
	}
	_ = unix.Madvise(memory, unix.MADV_DONTFORK) // libibverbs leaves this out on kernels that copy pinned pages at a fork
	return memory, nil
}

func lockLimit() uint64 {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit)
	return limit.Cur
}

// affordableRails leaves room under the memlock limit for many links, since a link with no rail must use TCP.
func affordableRails() int {
	const links = 64
	return int(min(max(lockLimit()/uint64(links*linkBytes()), 1), mostRails))
}

func registrationError(cause error) error {
	if limit := lockLimit(); limit != unix.RLIM_INFINITY {
		return fmt.Errorf("cannot register %d bytes for a link (%w): the memlock limit is %d bytes, for all links together; "+
			"raise it with ulimit -l, or with --ulimit memlock=-1 in Docker", linkBytes(), cause, limit)
	}
	return fmt.Errorf("cannot register %d bytes for a link (%w), although the memlock limit is unlimited", linkBytes(), cause)
}

// checkLockLimit finds a limit that is too low for even one link. A privileged process
// is exempt, and locking is the way to learn whether this is one.
func checkLockLimit() error {
	if lockLimit() >= uint64(linkBytes()) {
		return nil
	}
	memory, err := mapRings()
	if err != nil {
		return err
	}
	if err = errors.Join(unix.Mlock(memory), unix.Munmap(memory)); err != nil {
		return registrationError(err)
	}
	return nil
}

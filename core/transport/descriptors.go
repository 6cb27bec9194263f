package transport

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

// The limit on open files belongs to the host program, which may rely on it for select, so the library never raises it.
const raiseTheLimit = "raise it with ulimit -n before starting the process, or with --ulimit nofile in Docker"

// spareDescriptors is a low estimate of what a process has open apart from its connections.
const spareDescriptors = 16

func descriptorLimit() uint64 {
	limit := unix.Rlimit{Cur: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	return limit.Cur
}

// CheckRoomFor fails if the process could never hold this many connections. holder names who needs them.
func CheckRoomFor(connections int, holder string) error {
	needed := uint64(connections + spareDescriptors)
	if limit := descriptorLimit(); limit < needed {
		return status.Errorf(status.Resource, "%s needs at least %d open files, but this process's limit is %d; %s",
			holder, needed, limit, raiseTheLimit)
	}
	return nil
}

// HasSpareDescriptors reports whether the process can afford connections that it could do without.
// The kernel gives out the lowest free number, so one at a third of the limit is in use only if that many have been open.
// It looks at a run of them, since closing leaves gaps.
func HasSpareDescriptors() bool {
	const run = 32
	third := uintptr(descriptorLimit() / 3)
	for number := third; number < third+run; number++ {
		if _, err := unix.FcntlInt(number, unix.F_GETFD, 0); err == nil {
			return false
		}
	}
	return true
}

// ExplainLimit adds the remedy to an error that the limit on open files caused. It returns any other as it is.
func ExplainLimit(err error) error {
	if !errors.Is(err, unix.EMFILE) {
		return err
	}
	return fmt.Errorf("%w: this process has reached its limit of %d; %s", err, descriptorLimit(), raiseTheLimit)
}

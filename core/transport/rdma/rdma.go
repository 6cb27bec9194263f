// Package rdma links two nodes through reliable connections of InfiniBand or RoCE: one, called a rail, for each port
// of the fastest fabric that reaches from one to the other.
//
// Each end writes frames into a ring in the other's memory. The authenticated TCP socket over which the
// connection was set up stays open, to report the peer's death. The verbs are built in by the tag "rdma",
// and libibverbs is opened on first use.
package rdma

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"
)

// Options are a node's settings for its links.
type Options struct {
	// Device is GRADWIRE_RDMA_DEVICE: NAME[:PORT[:GID]], or empty to choose.
	Device string
	// InterfaceChosen says that the user named the job's network interface, which then decides the port too.
	InterfaceChosen bool
	// Avoided, unless it is nil, hears why a link does without some of the best ports.
	Avoided func(cause error)
	// PeerTimeout is the silence after which a peer is dead.
	PeerTimeout time.Duration
	// Sealed has frames encrypted. It is the same at both ends.
	Sealed bool
}

// UnavailableError says why two nodes cannot use RDMA. Both ends get one, and their socket is still fit for TCP.
type UnavailableError struct{ Cause error }

func (e *UnavailableError) Error() string { return e.Cause.Error() }

// Report says whether this process can use RDMA.
type Report struct {
	Built  bool `json:"built"`
	Usable bool `json:"usable"`
	// Reason is empty if it is usable.
	Reason string `json:"reason"`
	// Devices describes each port of the host, usable or not.
	Devices []string `json:"devices"`
}

var (
	sysfs       fs.FS = os.DirFS("/sys/class")
	errNotBuilt       = errors.New("this build has no RDMA transport; install libibverbs-dev or rdma-core-devel, and build gradwire again")
	errNoDevice       = errors.New("this host has no RDMA device")
)

// Inspect is cheap: it opens no device, and loads no library on a host that has none.
func Inspect(device string) Report {
	report := Report{Built: built, Devices: []string{}}
	ports := listPorts(sysfs)
	for _, port := range ports {
		report.Devices = append(report.Devices, port.String())
	}
	usable, err := usablePorts(ports, device)
	if err == nil && device != "" { // it may name a GID that the port lacks
		_, err = listSources(sysfs, usable, Options{Device: device}, network{})
	}
	if err == nil {
		err = checkLockLimit()
	}
	report.Usable = err == nil
	if err != nil {
		report.Reason = err.Error()
	}
	return report
}

// usablePorts returns at least one port, or an error.
func usablePorts(ports []port, device string) ([]port, error) {
	if !built {
		return nil, errNotBuilt
	}
	ports, err := eligiblePorts(ports, device)
	if err != nil {
		return nil, err
	}
	names, err := accessibleDevices()
	if err != nil {
		return nil, err
	}
	first := ports[0].device
	ports = slices.DeleteFunc(ports, func(p port) bool { return !slices.Contains(names, p.device) })
	if len(ports) == 0 {
		return nil, fmt.Errorf("libibverbs cannot open %s; install its driver (ibverbs-providers), "+
			"and give this process access to /dev/infiniband", first)
	}
	return ports, nil
}

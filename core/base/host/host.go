// Package host answers questions about the machine that this process runs on.
package host

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

// Name is the host's name, for messages.
func Name() string {
	name, _ := os.Hostname()
	return name
}

// ID is a boot ID and a network namespace. Processes with the same can reach each other's abstract Unix sockets.
func ID() string {
	namespace, _ := os.Readlink("/proc/self/ns/net")
	return Machine() + " " + namespace
}

// Machine is the boot ID. Processes with the same run on the same cores.
func Machine() string {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return Name()
	}
	return strings.TrimSpace(string(boot))
}

// addresses lists an interface's addresses that need no zone, IPv4 first.
func addresses(of net.Interface) []string {
	var v4, v6 []string
	all, _ := of.Addrs()
	for _, address := range all {
		network, ok := address.(*net.IPNet)
		switch {
		case !ok || of.Flags&net.FlagUp == 0:
		case network.IP.To4() != nil:
			v4 = append(v4, network.IP.String())
		case !network.IP.IsLinkLocalUnicast():
			v6 = append(v6, network.IP.String())
		}
	}
	return append(v4, v6...)
}

// InterfaceAddress is the address of the named network interface.
func InterfaceAddress(name string) (string, error) {
	interfaces, _ := net.Interfaces()
	var usable []string
	for _, candidate := range interfaces {
		if found := addresses(candidate); len(found) > 0 {
			if candidate.Name == name {
				return found[0], nil
			}
			usable = append(usable, candidate.Name+" ("+found[0]+")")
		}
	}
	return "", status.Errorf(status.Config, "host %q has no network interface %q that is up and has an address; "+
		"set GRADWIRE_INTERFACE to one of: %s", Name(), name, strings.Join(usable, ", "))
}

// OutwardAddresses lists an address of each interface but loopback.
func OutwardAddresses() (outward []string) {
	interfaces, _ := net.Interfaces()
	for _, candidate := range interfaces {
		if found := addresses(candidate); len(found) > 0 && candidate.Flags&net.FlagLoopback == 0 {
			outward = append(outward, found[0])
		}
	}
	return outward
}

// The statfs magic numbers of file systems that several hosts mount.
var networkFileSystems = []uint32{
	unix.NFS_SUPER_MAGIC, unix.CEPH_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC, unix.AFS_SUPER_MAGIC,
	0x0bd00bd0, // Lustre
	0x47504653, // GPFS
	0x19830326, // BeeGFS
}

// OnNetworkFileSystem reports whether other hosts are likely to see the folder that holds path.
func OnNetworkFileSystem(path string) bool {
	var system unix.Statfs_t
	return unix.Statfs(filepath.Dir(path), &system) == nil && slices.Contains(networkFileSystems, uint32(system.Type))
}

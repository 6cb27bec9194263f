package rdma

import (
	"cmp"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// source is where a connection can leave this host: a port, and one of its addresses.
type source struct {
	port
	gidIndex int
	gid      netip.Addr
	// subnetBits is how much of gid its neighbors share.
	subnetBits int
	merit      int
}

func (s source) String() string {
	return fmt.Sprintf("%s:%d:%d (%s)", s.device, s.number, s.gidIndex, s.fabric)
}

// What makes one of a port's addresses better, least first. Each outweighs all before it.
const (
	meritRoutable = 1 << iota
	meritIPv4
	meritRoCEv2
	meritJobInterface
	meritJobAddress
)

// carriesJob reports whether the job's TCP traffic leaves by the same port.
func (s source) carriesJob() bool { return s.merit >= meritJobInterface }

// network is what a host knows of its IP networks.
type network struct {
	// jobAddress is the local one of a link's TCP connection, and jobInterface has it.
	jobAddress   netip.Addr
	jobInterface string
	// subnetBits has each of the host's addresses, in 16 bytes.
	subnetBits map[netip.Addr]int
}

func readNetwork(jobAddress netip.Addr) network {
	found := network{jobAddress: jobAddress, subnetBits: map[netip.Addr]int{}}
	interfaces, _ := net.Interfaces()
	for _, candidate := range interfaces {
		addresses, _ := candidate.Addrs()
		for _, address := range addresses {
			if subnet, ok := address.(*net.IPNet); ok {
				ones, bits := subnet.Mask.Size()
				found.subnetBits[netip.AddrFrom16([16]byte(subnet.IP.To16()))] = 128 - bits + ones
				if subnet.IP.Equal(jobAddress.AsSlice()) {
					found.jobInterface = candidate.Name
				}
			}
		}
	}
	return found
}

// A table of GIDs has up to a thousand entries and fills from the front, so its reading ends after mostUnused in a row.
const mostUnused = 32

// listSources gives the best address of each port that has one. It returns at least one source, or an error.
// If the user chose the job's interface and a port is behind that, it is the only one.
func listSources(system fs.FS, ports []port, options Options, ip network) (sources []source, err error) {
	chosen, err := parseChoice(options.Device)
	if err != nil {
		return nil, err
	}
	for _, p := range ports {
		var addresses []source
		for index, last := max(chosen.gid, 0), max(chosen.gid, 0); index <= last+mostUnused && (chosen.gid < 0 || index == chosen.gid); index++ {
			gid, err := netip.ParseAddr(attribute(system, p.folder(), "gids", strconv.Itoa(index)))
			if err == nil && [8]byte(gid.AsSlice()[8:]) != [8]byte{} { // an unused entry is at most a prefix
				s := source{port: p, gidIndex: index, gid: gid, subnetBits: cmp.Or(ip.subnetBits[gid], 64)}
				s.merit = s.judge(system, ip)
				last = index
				addresses = append(addresses, s)
			}
		}
		if len(addresses) > 0 {
			sources = append(sources, slices.MaxFunc(addresses, func(a, b source) int { return cmp.Compare(a.merit, b.merit) }))
		}
	}
	if len(sources) == 0 {
		return nil, fmt.Errorf("%v has no such address (GID); give its network interface an IP address, "+
			"or change GRADWIRE_RDMA_DEVICE=%q", ports, options.Device)
	}
	if at := slices.IndexFunc(sources, source.carriesJob); options.InterfaceChosen && at >= 0 {
		return sources[at : at+1], nil
	}
	return sources, nil
}

func (s source) judge(system fs.FS, ip network) (merit int) {
	add := func(worth int, holds bool) {
		if holds {
			merit += worth
		}
	}
	if s.fabric == infiniBand {
		// The hardware address of an IP-over-InfiniBand interface ends in its port's GID.
		hardware, _ := net.ParseMAC(attribute(system, "net", ip.jobInterface, "address"))
		add(meritJobInterface, len(hardware) == 20 && slices.Equal(hardware[12:], s.gid.AsSlice()[8:]))
		return merit
	}
	index := strconv.Itoa(s.gidIndex)
	add(meritRoutable, !s.gid.IsLinkLocalUnicast())
	add(meritIPv4, s.gid.Is4In6())
	add(meritRoCEv2, attribute(system, s.folder(), "gid_attrs/types", index) == "RoCE v2")
	add(meritJobInterface, ip.jobInterface != "" && attribute(system, s.folder(), "gid_attrs/ndevs", index) == ip.jobInterface)
	add(meritJobAddress, s.gid.Unmap() == ip.jobAddress.Unmap())
	return merit
}

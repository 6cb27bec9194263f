package rdma

import (
	"cmp"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"
)

// The fabrics. iWARP and EFA, the others, cannot make a reliable connection from an exchange of addresses.
const (
	infiniBand  = "InfiniBand"
	roce        = "RoCE"
	unsupported = "neither InfiniBand nor RoCE"
)

// port is one port of a device, as /sys/class describes it.
type port struct {
	device string
	number int
	fabric string
	state  string
}

func (p port) String() string {
	return fmt.Sprintf("%s:%d (%s, %s)", p.device, p.number, p.fabric, p.state)
}

func (p port) folder() string { return fmt.Sprintf("infiniband/%s/ports/%d", p.device, p.number) }

// attribute is empty if the file cannot be read, as is so for the unused entries of a table.
func attribute(system fs.FS, elements ...string) string {
	text, _ := fs.ReadFile(system, path.Join(elements...))
	return strings.TrimSpace(string(text))
}

// numbered lists the entries of a folder whose names are numbers, in order.
func numbered(system fs.FS, elements ...string) (numbers []int) {
	entries, _ := fs.ReadDir(system, path.Join(elements...))
	for _, entry := range entries {
		if number, err := strconv.Atoi(entry.Name()); err == nil {
			numbers = append(numbers, number)
		}
	}
	slices.Sort(numbers)
	return numbers
}

func listPorts(system fs.FS) (ports []port) {
	devices, _ := fs.ReadDir(system, "infiniband")
	for _, device := range devices {
		for _, number := range numbered(system, "infiniband", device.Name(), "ports") {
			p := port{device: device.Name(), number: number, fabric: roce}
			if attribute(system, "infiniband", p.device, "node_type") != "1: CA" {
				p.fabric = unsupported
			} else if attribute(system, p.folder(), "link_layer") == infiniBand {
				p.fabric = infiniBand
			}
			_, p.state, _ = strings.Cut(strings.ToLower(attribute(system, p.folder(), "state")), ": ")
			ports = append(ports, p)
		}
	}
	return ports
}

// choice is a parsed GRADWIRE_RDMA_DEVICE. A number that was not given is -1.
type choice struct {
	device    string
	port, gid int
}

func parseChoice(text string) (choice, error) {
	parts := strings.Split(strings.TrimSpace(text), ":")
	numbers := [2]int{-1, -1}
	for i, part := range parts[1:] {
		number, err := strconv.ParseUint(part, 10, 8)
		if err != nil || i >= len(numbers) {
			return choice{}, fmt.Errorf("GRADWIRE_RDMA_DEVICE=%q is not valid; use NAME[:PORT[:GID]], such as mlx5_0 or mlx5_0:1:3", text)
		}
		numbers[i] = int(number)
	}
	return choice{parts[0], numbers[0], numbers[1]}, nil
}

// eligiblePorts keeps the active ports that the user's choice allows. It returns at least one, or an error.
func eligiblePorts(ports []port, device string) ([]port, error) {
	chosen, err := parseChoice(device)
	if err != nil {
		return nil, err
	}
	eligible := slices.DeleteFunc(slices.Clone(ports), func(p port) bool {
		return p.state != "active" || p.fabric == unsupported ||
			chosen.device != "" && chosen.device != p.device || chosen.port >= 0 && chosen.port != p.number
	})
	switch {
	case len(eligible) > 0:
		return eligible, nil
	case len(ports) == 0:
		return nil, errNoDevice
	case device != "":
		return nil, fmt.Errorf("GRADWIRE_RDMA_DEVICE=%q names no active InfiniBand or RoCE port; this host has %v", device, ports)
	}
	return nil, fmt.Errorf("no InfiniBand or RoCE port is active; this host has %v", ports)
}

// source is where a connection leaves this host: a port, and one of its addresses.
type source struct {
	port
	gidIndex int
	gid      netip.Addr
	merit    int
}

func (s source) String() string {
	return fmt.Sprintf("%s:%d:%d (%s)", s.device, s.number, s.gidIndex, s.fabric)
}

// What makes a source better, least first. Each outweighs all before it.
const (
	meritRoutable = 1 << iota
	meritIPv4
	meritRoCEv2
	meritInfiniBand
	meritJobInterface
	meritJobAddress
)

// chooseSource prefers the port behind the job's own address, since that is known to reach the peer.
func chooseSource(system fs.FS, ports []port, device string, jobAddress netip.Addr, jobInterface string) (source, error) {
	chosen, err := parseChoice(device)
	if err != nil {
		return source{}, err
	}
	var sources []source
	for _, p := range ports {
		for _, index := range numbered(system, p.folder(), "gids") {
			if chosen.gid >= 0 && chosen.gid != index {
				continue
			}
			gid, err := netip.ParseAddr(attribute(system, p.folder(), "gids", strconv.Itoa(index)))
			if err == nil && [8]byte(gid.AsSlice()[8:]) != [8]byte{} { // an unused entry is at most a prefix
				s := source{port: p, gidIndex: index, gid: gid}
				s.merit = s.rate(system, jobAddress, jobInterface)
				sources = append(sources, s)
			}
		}
	}
	if len(sources) == 0 {
		return source{}, fmt.Errorf("%v has no such address (GID); give its network interface an IP address, "+
			"or change GRADWIRE_RDMA_DEVICE=%q", ports, device)
	}
	return slices.MaxFunc(sources, func(a, b source) int { return cmp.Compare(a.merit, b.merit) }), nil
}

func (s source) rate(system fs.FS, jobAddress netip.Addr, jobInterface string) (merit int) {
	add := func(worth int, holds bool) {
		if holds {
			merit += worth
		}
	}
	if s.fabric == infiniBand {
		// The hardware address of an IP-over-InfiniBand interface ends in its port's GID.
		hardware, _ := net.ParseMAC(attribute(system, "net", jobInterface, "address"))
		add(meritJobInterface, len(hardware) == 20 && slices.Equal(hardware[12:], s.gid.AsSlice()[8:]))
		return merit + meritInfiniBand
	}
	index := strconv.Itoa(s.gidIndex)
	add(meritRoutable, !s.gid.IsLinkLocalUnicast())
	add(meritIPv4, s.gid.Is4In6())
	add(meritRoCEv2, attribute(system, s.folder(), "gid_attrs/types", index) == "RoCE v2")
	add(meritJobInterface, jobInterface != "" && attribute(system, s.folder(), "gid_attrs/ndevs", index) == jobInterface)
	add(meritJobAddress, s.gid.Unmap() == jobAddress.Unmap())
	return merit
}

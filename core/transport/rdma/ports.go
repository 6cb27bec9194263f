package rdma

import (
	"fmt"
	"io/fs"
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
	// megabits is its rate, or 0 if that is unknown.
	megabits int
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
			var gigabits float64
			_, _ = fmt.Sscan(attribute(system, p.folder(), "rate"), &gigabits) // as in "100 Gb/sec (4X EDR)"
			p.megabits = int(gigabits * 1000)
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

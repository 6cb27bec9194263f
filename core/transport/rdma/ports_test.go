package rdma

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"testing/fstest"
)

// mixedHost describes, as /sys/class would, two RoCE ports, three of InfiniBand with one down, and an iWARP card.
func mixedHost() fstest.MapFS {
	system := fstest.MapFS{}
	put := func(name, text string) { system[name] = &fstest.MapFile{Data: []byte(text + "\n")} }
	add := func(device, kind, layer, state string, gids ...[3]string) {
		folder := port{device: device, number: 1}.folder()
		put("infiniband/"+device+"/node_type", kind)
		put(folder+"/link_layer", layer)
		put(folder+"/state", state)
		put(folder+"/rate", map[string]string{"Ethernet": "25 Gb/sec (1X EDR)", "InfiniBand": "200 Gb/sec (4X HDR)"}[layer])
		for index, gid := range gids {
			for i, table := range []string{"gids", "gid_attrs/types", "gid_attrs/ndevs"} {
				put(fmt.Sprintf("%s/%s/%d", folder, table, index), gid[i])
			}
		}
	}
	for i := range 2 {
		name, address := fmt.Sprint("eth", i), fmt.Sprintf("0000:0000:0000:0000:0000:ffff:0a00:0%d01", i)
		add(fmt.Sprint("roce", i), "1: CA", "Ethernet", "4: ACTIVE", [3]string{"fe80::1", "IB/RoCE v1", name},
			[3]string{"fe80::1", "RoCE v2", name}, [3]string{address, "IB/RoCE v1", name}, [3]string{address, "RoCE v2", name}, [3]string{"::"})
	}
	add("ib0", "1: CA", "InfiniBand", "1: DOWN", [3]string{"fe80::a"})
	add("ib1", "1: CA", "InfiniBand", "4: ACTIVE", [3]string{"fe80::b"}, [3]string{"fe80::"})
	add("ib2", "1: CA", "InfiniBand", "4: ACTIVE", [3]string{"fe80::c"})
	add("iwarp", "4: RNIC", "Ethernet", "4: ACTIVE", [3]string{"1::1"})
	put("net/ipoib/address", "00:00:10:49:fe:80:00:00:00:00:00:00:00:00:00:00:00:00:00:0c")
	return system
}

func sourcesOf(system fstest.MapFS, options Options, address, networkInterface string) ([]source, error) {
	ports, err := eligiblePorts(listPorts(system), options.Device)
	if err != nil {
		return nil, err
	}
	return listSources(system, ports, options, network{jobAddress: netip.MustParseAddr(address), jobInterface: networkInterface})
}

func TestTheUserMayChooseThePortByItsNameOrItsInterface(t *testing.T) {
	system := mixedHost()
	for _, c := range []struct{ device, address, networkInterface, want string }{
		{"", "10.0.1.1", "eth1", "[roce1:1:3 (RoCE)]"},
		{"", "10.9.9.9", "eth0", "[roce0:1:3 (RoCE)]"},
		{"", "10.2.0.1", "ipoib", "[ib2:1:0 (InfiniBand)]"},
		{"", "10.3.0.1", "management", "[ib1:1:0 (InfiniBand) ib2:1:0 (InfiniBand) roce0:1:3 (RoCE) roce1:1:3 (RoCE)]"},
		{"roce0", "10.0.1.1", "eth1", "[roce0:1:3 (RoCE)]"},
		{"roce0:1:1", "10.0.1.1", "eth1", "[roce0:1:1 (RoCE)]"},
		{"roce0:1:4", "10.0.1.1", "eth1", "no such address"},
		{"roce0:2", "10.0.1.1", "eth1", "names no active"},
		{"ib0", "10.0.1.1", "eth1", "ib0:1 (InfiniBand, down)"},
		{"iwarp", "10.0.1.1", "eth1", "names no active"},
		{"roce0:x", "10.0.1.1", "eth1", "is not valid"},
		{"roce0:1:1:1", "10.0.1.1", "eth1", "is not valid"},
	} {
		chosen, err := sourcesOf(system, Options{Device: c.device, InterfaceChosen: true}, c.address, c.networkInterface)
		if got := fmt.Sprint(chosen, err); !strings.Contains(got, c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

package worker_test

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// segmentsTo is the kernel's count of the segments with data that this process has sent to a server's port. On
// loopback, a write of less than 32 KiB is one segment.
func segmentsTo(t *testing.T, server *node.Node) (count uint32) {
	address, err := netip.ParseAddrPort(server.Roster.Contacts[server.ID].TCP)
	check(t, err)
	entries, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	for _, entry := range entries {
		socket, _ := strconv.Atoi(entry.Name())
		peer, _ := unix.Getpeername(socket)
		if peer, is := peer.(*unix.SockaddrInet4); is && peer.Port == int(address.Port()) {
			info, err := unix.GetsockoptTCPInfo(socket, unix.IPPROTO_TCP, unix.TCP_INFO)
			check(t, err)
			count += info.Data_segs_out
		}
	}
	return count
}

// whileStopped runs work while no server can read or answer.
func whileStopped(servers []*node.Node, work func()) {
	if len(servers) == 0 {
		work()
		return
	}
	servers[0].Loop.Do(func() { whileStopped(servers[1:], work) })
}

func TestACallOnManyTablesIsOneWriteToEachServerAndOneRoundTrip(t *testing.T) {
	onLayouts(t, []layout{{1, 2, "tcpx1"}, {1, 2, "auto"}}, func(t *testing.T, j *job) {
		const mostTables = 100
		store, ids := j.open()[0], []int64{1, 2, 3, 4, 5, 6, 7, 8}
		for _, key := range keys(series(0, mostTables)...) {
			check(t, began(store.InitTable(key, table.Spec{Dim: 1})).wait())
		}
		bytesSent := func() (bytes uint64) {
			store.Node.Loop.Do(func() { bytes = store.Node.Loop.BytesSent })
			return bytes
		}
		goesAtOnce := func(what string, begin func() pending) {
			var call pending
			var sent uint64
			check(t, began(store.Barrier()).wait())
			whileStopped(j.dedicated, func() {
				writes := func() []uint32 { return []uint32{segmentsTo(t, j.dedicated[0]), segmentsTo(t, j.dedicated[1])} }
				before := writes()
				call = begin()
				sent = bytesSent()
				if after := writes(); j.transport != "auto" && (after[0] != before[0]+1 || after[1] != before[1]+1) {
					t.Errorf("%s took the writes to the servers from %v to %v", what, before, after)
				}
			})
			check(t, call.wait())
			if late := bytesSent() - sent; late > 0 {
				t.Errorf("%s sent %d bytes after its first write", what, late)
			}
		}
		for round, tables := range []int{1, 26, mostTables} {
			names, lists := keys(series(0, tables)...), slices.Repeat(idList(ids), tables)
			pushed, pulled := slices.Repeat([]float32{float32(1 + round)}, len(ids)), make([]tensor.Tensor, tables)
			for i := range pulled {
				pulled[i] = matrix(make([]float32, len(ids)), 1)
			}
			goesAtOnce(fmt.Sprintf("a push of %d tables", tables), func() pending {
				return began(store.PushRows(names, lists, slices.Repeat(list(matrix(pushed, 1)), tables), 0))
			})
			goesAtOnce(fmt.Sprintf("a pull of %d tables", tables), func() pending { return began(store.PullRows(names, lists, pulled, 0)) })
			if got := tensor.View[float32](pulled[tables-1].Data); !slices.Equal(got, pushed) {
				t.Errorf("the last of %d tables has %v", tables, got)
			}
		}
	})
}

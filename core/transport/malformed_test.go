package transport_test

import (
	"net"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport/shm"
	"github.com/gradwire/gradwire/core/transport/tcp"
	"github.com/gradwire/gradwire/core/wire"
)

func TestTCPRefusesBadNumbering(t *testing.T) {
	for complaint, header := range map[string]wire.Header{
		"frame 2 follows frame 0":     {Service: wire.ServiceLoop, Sequence: 2},
		"acknowledged but never sent": {Service: wire.ServiceLoop, Sequence: 1, Acknowledged: 1},
	} {
		dialed, accepted := sockets(t, "tcp")
		link, err := tcp.Join(accepted, withoutRedial(t))
		must(t, err)
		encoded := make([]byte, wire.HeaderBytes)
		(&wire.Frame{Header: header}).PutHeader(encoded)
		_, err = dialed.Write(encoded)
		must(t, err)
		if err := (&end{link: link}).drain(); !strings.Contains(err.Error(), complaint) {
			t.Errorf("got %q, want %q", err, complaint)
		}
		link.Close()
		must(t, dialed.Close())
	}
}

func TestSharedMemoryRefusesAFileThatCouldFault(t *testing.T) {
	proper := shm.SegmentBytes
	for name, file := range map[string]struct{ size, seals, copies int }{
		"no file":   {proper, unix.F_SEAL_SHRINK, 0},
		"two files": {proper, unix.F_SEAL_SHRINK, 2},
		"unsealed":  {proper, 0, 1},
		"too small": {proper / 2, unix.F_SEAL_SHRINK, 1},
		"odd size":  {proper + 2*os.Getpagesize(), unix.F_SEAL_SHRINK, 1},
	} {
		descriptor, err := unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING)
		must(t, err)
		must(t, unix.Ftruncate(descriptor, int64(file.size)))
		_, err = unix.FcntlInt(uintptr(descriptor), unix.F_ADD_SEALS, file.seals)
		must(t, err)
		dialed, accepted := sockets(t, "unix")
		before := countResources(t)
		_, _, err = dialed.Conn.(*net.UnixConn).WriteMsgUnix([]byte{0}, unix.UnixRights([]int{descriptor, descriptor}[:file.copies]...), nil)
		must(t, err)
		if _, err := shm.Accept(accepted, nil); err == nil {
			t.Errorf("%s was accepted", name)
		}
		if after := countResources(t); after.descriptors != before.descriptors-1 {
			t.Errorf("%s: %+v are left, from %+v and less the socket", name, after, before)
		}
		must(t, dialed.Close())
		must(t, unix.Close(descriptor))
	}
}

func TestARefusedOfferLeavesNothing(t *testing.T) {
	dialed, accepted := sockets(t, "unix")
	must(t, accepted.Close())
	want := countResources(t)
	want.descriptors, want.guarded = want.descriptors-1, want.guarded-1
	segment, err := shm.Reserve()
	must(t, err)
	if _, err := shm.Offer(dialed, segment, nil); err == nil || countResources(t) != want {
		t.Errorf("%v, leaving %+v, want %+v", err, countResources(t), want)
	}
}

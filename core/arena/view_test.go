package arena

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

const neighborVariable = "ARENA_TEST_NEIGHBOR"

// greeting is what the neighbor's process says of its two buffers, which hold 1s and 2s.
type greeting struct {
	Shared   Ref
	Ordinary uint64
}

func TestMain(m *testing.M) {
	address := os.Getenv(neighborVariable)
	if address == "" {
		os.Exit(m.Run())
	}
	conn, region := must(net.DialUnix("unix", nil, &net.UnixAddr{Name: address})), must(New(Options{}))
	must(region.Exchange(conn))
	shared, ordinary := must(region.Alloc(2*minViewBytes)), must(ordinaryBlock(mebibyte))
	fill(shared.Data, 1)
	fill(ordinary.Data, 2)
	_ = binary.Write(conn, binary.LittleEndian, greeting{shared.Ref, Address(ordinary.Data)})
	_, _ = conn.Read(make([]byte, 1))
}

func startNeighbor(t *testing.T, region *Region, attributes *syscall.SysProcAttr) (*View, greeting, *exec.Cmd) {
	listener := must(net.ListenUnix("unix", &net.UnixAddr{Name: "@gradwire-test-" + rand.Text()}))
	defer listener.Close()
	child := exec.Command(must(os.Executable()))
	child.Env = append(os.Environ(), neighborVariable+"="+listener.Addr().String())
	child.SysProcAttr = attributes
	if err := child.Start(); errors.Is(err, unix.EPERM) {
		t.Skip("it needs the right to make a PID namespace")
	} else if err != nil {
		t.Fatal(err)
	}
	conn := must(listener.AcceptUnix())
	t.Cleanup(func() {
		_ = conn.Close()
		_ = child.Wait()
	})
	view := must(region.Exchange(conn))
	t.Cleanup(view.Close)
	var said greeting
	if err := binary.Read(conn, binary.LittleEndian, &said); err != nil {
		t.Fatal(err)
	}
	return view, said, child
}

func requireReadable(t *testing.T, view *View, said greeting) {
	t.Helper()
	got := make([]byte, mebibyte)
	if err := view.Read(got, said.Ordinary); err != nil || !view.Direct() || !isAll(got, 2) {
		t.Fatalf("a direct read gave %v, or other bytes", err)
	}
}

func TestAKilledNeighborsRegionStaysReadableAndItsPIDIsNotTrusted(t *testing.T) {
	view, said, child := startNeighbor(t, newRegion(t, Options{}), nil)
	requireReadable(t, view, said)
	if err := view.Read(make([]byte, 8), 8); !errors.Is(err, unix.EFAULT) {
		t.Errorf("a read of unmapped memory gave %v", err)
	}
	start := must(view.Resolve(said.Shared, mebibyte))
	_ = child.Process.Kill()
	_ = child.Wait()
	if whole := must(view.Resolve(said.Shared, 2*minViewBytes)); !isAll(whole, 1) || !isAll(start, 1) {
		t.Error("the region changed")
	}
	if err := view.Read(make([]byte, 8), said.Ordinary); !errors.Is(err, ErrGone) {
		t.Errorf("a read of a dead process gave %v", err)
	}
	// This process stands in for one that has inherited the PID, and has memory at the same addresses.
	impostor := must(ordinaryBlock(1))
	defer impostor.Free()
	view.pid, view.secretAddress = os.Getpid(), Address(impostor.Data)
	if err := view.Read(make([]byte, 1), Address(impostor.Data)); !errors.Is(err, ErrGone) {
		t.Errorf("a read of another process gave %v", err)
	}
}

func TestOnlyTheOuterOfTwoPIDNamespacesReadsDirectly(t *testing.T) {
	view, said, _ := startNeighbor(t, newRegion(t, Options{}), &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID})
	requireReadable(t, view, said)
	if view.PeerDirect() {
		t.Error("the inner process claims to read one that it cannot see")
	}
}

func TestAViewCannotShrinkOrReachPastTheRegion(t *testing.T) {
	view, said, _ := startNeighbor(t, newRegion(t, Options{NoDirectReads: true}), nil)
	if view.Direct() || view.Read(make([]byte, 8), said.Ordinary) == nil {
		t.Error("direct reads are on")
	}
	if !isAll(must(view.ResolveWritable(said.Shared, pageBytes)), 1) || unix.Ftruncate(view.descriptor, 0) == nil {
		t.Error("the region has other bytes, or a neighbor can shrink it")
	}
	if !isAll(must(view.Resolve(4*minViewBytes, 8)), 0) {
		t.Error("memory in no block is not zeros")
	}
	for ref, bytes := range map[Ref]int{0: -1, 1: view.fileBytes, Ref(view.fileBytes): 1, 1<<64 - 1: 2} {
		if _, err := view.Resolve(ref, bytes); err == nil {
			t.Errorf("%d bytes at %d were resolved", bytes, ref)
		}
	}
}

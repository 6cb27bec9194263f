package arena

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"net"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/status"
)

const minViewBytes = 16 << 20

// ErrGone is Read's error once the neighbor has died or left its job.
var ErrGone = errors.New("the process is gone")

// View is what a node can reach of one neighbor. It is not safe for concurrent use.
type View struct {
	descriptor, fileBytes int
	holders               int
	// Each mapping is of the file's start, and longer than the last of its kind. Slices of the earlier ones may still be in use.
	mappings           [][]byte
	readable, writable []byte // the last of each kind

	pid           int
	secret        [secretBytes]byte
	secretAddress uint64
	direct, seen  bool

	// Read's arguments are kept here so that it allocates nothing.
	local  [2]unix.Iovec
	remote [2]unix.RemoteIovec
	found  [secretBytes]byte
}

func newSecret() ([]byte, error) {
	secret, err := buffer.Map(secretBytes) // which a forked child lacks
	if err == nil {
		_, _ = rand.Read(secret)
	}
	return secret, err
}

// Exchange shows the region to the other end of an authenticated connection, which does the same.
func (r *Region) Exchange(conn *net.UnixConn) (*View, error) {
	if err := r.show(conn); err != nil {
		return nil, err
	}
	var greeting [8 + secretBytes]byte
	descriptor, fileBytes, err := ReceiveFile(conn, greeting[:])
	if err != nil {
		return nil, err
	}
	v := &View{descriptor: descriptor, fileBytes: fileBytes, holders: 1, pid: peerPID(conn)}
	v.secretAddress = binary.LittleEndian.Uint64(greeting[:])
	copy(v.secret[:], greeting[8:])
	v.direct = !r.options.NoDirectReads && v.pid > 0
	v.direct = v.Read(nil, 0) == nil
	verdict := []byte{0}
	if v.direct {
		verdict[0] = 1
	}
	if _, err = conn.Write(verdict); err == nil {
		_, err = io.ReadFull(conn, verdict)
	}
	if err != nil {
		v.Close()
		return nil, err
	}
	v.seen = verdict[0] == 1
	return v, nil
}

func (r *Region) show(conn *net.UnixConn) error {
	descriptor, greeting, err := r.openForNeighbor()
	if err != nil {
		return err
	}
	defer forkguard.Close(descriptor)
	return SendFile(conn, descriptor, greeting)
}

func (r *Region) openForNeighbor() (descriptor int, greeting []byte, err error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.closed {
		return -1, nil, errLeft
	}
	if descriptor, err = unix.FcntlInt(uintptr(r.descriptor), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return -1, nil, err
	}
	forkguard.Add(descriptor)
	return descriptor, append(binary.LittleEndian.AppendUint64(nil, Address(r.secret)), r.secret...), nil
}

// peerPID is the kernel's word, in this process's PID namespace. It is 0 if the peer cannot be seen from there.
func peerPID(conn *net.UnixConn) (pid int) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(descriptor uintptr) {
			if credentials, err := unix.GetsockoptUcred(int(descriptor), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
				pid = int(credentials.Pid)
			}
		})
	}
	return pid
}

// Resolve returns part of the neighbor's region, which is read-only, and readable until Close whatever the neighbor does.
func (v *View) Resolve(ref Ref, bytes int) ([]byte, error) {
	return v.resolve(&v.readable, unix.PROT_READ, ref, bytes)
}

// ResolveWritable is Resolve for memory that the neighbor has lent for writing.
func (v *View) ResolveWritable(ref Ref, bytes int) ([]byte, error) {
	return v.resolve(&v.writable, unix.PROT_READ|unix.PROT_WRITE, ref, bytes)
}

func (v *View) resolve(mapped *[]byte, protection int, ref Ref, bytes int) ([]byte, error) {
	if bytes < 0 || ref > Ref(v.fileBytes) || bytes > v.fileBytes-int(ref) {
		return nil, status.Errorf(status.Internal, "protocol violation: %d bytes at %d lie outside a neighbor's shared memory", bytes, ref)
	}
	end := int(ref) + bytes
	if end > len(*mapped) {
		size := min(v.fileBytes, max(minViewBytes, 1<<bits.Len(uint(end-1))))
		mapping, err := mapFile(v.descriptor, extent{0, size}, protection)
		if err != nil {
			return nil, status.Errorf(status.Resource, "cannot map %d bytes of a neighbor's shared memory: %v; check ulimit -v", size, err)
		}
		_ = unix.Madvise(mapping, unix.MADV_DONTFORK)
		_ = unix.Madvise(mapping, unix.MADV_DONTDUMP) // a core dump would fill in every hole
		v.mappings = append(v.mappings, mapping)
		*mapped = mapping[:size]
	}
	return (*mapped)[ref:end:end], nil
}

// Direct reports whether a probe found that Read works, and the kernel has not refused it since.
func (v *View) Direct() bool { return v.direct }

// PeerDirect is the neighbor's Direct for this node.
func (v *View) PeerDirect() bool { return v.seen }

// Read fills to from an Address in the neighbor's process. It fails, and leaves to undefined, if that memory is not
// mapped, if the neighbor is gone, or if the kernel has stopped allowing it.
func (v *View) Read(to []byte, address uint64) error {
	if !v.direct {
		return errors.New("the kernel does not let this process read its neighbor")
	}
	// The secret comes in the same call, so a process that has inherited the PID is never taken for the neighbor.
	v.found = [secretBytes]byte{}
	v.local[0] = unix.Iovec{Base: &v.found[0], Len: secretBytes}
	v.local[1] = unix.Iovec{Base: unsafe.SliceData(to), Len: uint64(len(to))}
	v.remote[0] = unix.RemoteIovec{Base: uintptr(v.secretAddress), Len: secretBytes}
	v.remote[1] = unix.RemoteIovec{Base: uintptr(address), Len: len(to)}
	count, err := unix.ProcessVMReadv(v.pid, v.local[:], v.remote[:], 0)
	v.local[1].Base = nil
	switch {
	case errors.Is(err, unix.EPERM) || errors.Is(err, unix.ENOSYS):
		v.direct = false
		fallthrough
	case err != nil && !errors.Is(err, unix.ESRCH) && !errors.Is(err, unix.EFAULT):
		return fmt.Errorf("process_vm_readv: %w", err)
	case err != nil || v.found != v.secret:
		return ErrGone
	case count != secretBytes+len(to):
		return fmt.Errorf("process_vm_readv: %w", unix.EFAULT)
	}
	return nil
}

// Retain adds a holder, who must call Close too.
func (v *View) Retain() *View {
	v.holders++
	return v
}

// Close drops a holder. The last unmaps everything that Resolve has returned.
func (v *View) Close() {
	v.holders--
	if v.holders > 0 {
		return
	}
	for _, mapping := range v.mappings {
		unmap(mapping)
	}
	forkguard.Close(v.descriptor)
	*v = View{descriptor: -1}
}

// Fence keeps memory accesses from crossing it. A reader puts one between reading a neighbor's data and the atomic load
// which shows that the data was still valid. The owner puts one between withdrawing the data and changing it.
func Fence() {
	var word atomic.Uint32
	word.Add(1)
	word.Load()
}

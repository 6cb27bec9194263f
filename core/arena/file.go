package arena

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
)

const hugePageBytes = 2 << 20

var pageBytes = os.Getpagesize()

func wholePages(bytes int) int { return roundUp(max(bytes, 1), pageBytes) }

// alignmentOf is for both a block's offset and its address, which a huge page needs to agree.
func alignmentOf(bytes int) int {
	if bytes >= hugePageBytes {
		return hugePageBytes
	}
	return pageBytes
}

// CreateFile makes a sparse anonymous file whose size cannot change. Close it with forkguard.Close.
func CreateFile(bytes int) (int, error) {
	descriptor, err := unix.MemfdCreate("gradwire", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, fmt.Errorf("memfd_create: %w", err)
	}
	forkguard.Add(descriptor)
	if err = unix.Ftruncate(descriptor, int64(bytes)); err == nil {
		_, err = unix.FcntlInt(uintptr(descriptor), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		forkguard.Close(descriptor)
		return -1, fmt.Errorf("sizing shared memory: %w", err)
	}
	return descriptor, nil
}

// Populate gives a range of a file its pages, so that a shortage is an error now, and not a signal later.
func Populate(descriptor, offset, bytes int) (err error) {
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Fallocate(descriptor, 0, int64(offset), int64(bytes))
	}
	return err
}

func discard(descriptor int, place extent) error {
	return unix.Fallocate(descriptor, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(place.start), int64(place.bytes))
}

// mapAnonymous returns whole pages at an address that suits their size.
func mapAnonymous(bytes, protection int) ([]byte, error) {
	size, alignment := wholePages(bytes), alignmentOf(bytes)
	padded := size + alignment - pageBytes
	start, err := unix.MmapPtr(-1, 0, nil, uintptr(padded), protection, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	all := unsafe.Slice((*byte)(start), padded)
	skipped := int(-Address(all) % uint64(alignment))
	unmap(all[:skipped])
	unmap(all[skipped+size:])
	return all[skipped : skipped+size : skipped+size], nil
}

func mapFile(descriptor int, place extent, protection int) ([]byte, error) {
	mapping, err := mapAnonymous(place.bytes, unix.PROT_NONE)
	if err != nil {
		return nil, err
	}
	_, err = unix.MmapPtr(descriptor, int64(place.start), unsafe.Pointer(&mapping[0]), uintptr(place.bytes), protection, unix.MAP_SHARED|unix.MAP_FIXED)
	if err != nil {
		unmap(mapping)
		return nil, err
	}
	return mapping, nil
}

func mapBlock(descriptor int, place extent) ([]byte, error) {
	mapping, err := mapFile(descriptor, place, unix.PROT_READ|unix.PROT_WRITE)
	if err != nil {
		return nil, err
	}
	takeHugePages(mapping)
	if err = Populate(descriptor, place.start, place.bytes); err != nil {
		unmap(mapping)
		return nil, err
	}
	_ = unix.Madvise(mapping, unix.MADV_POPULATE_WRITE) // one call in place of a fault for each page
	return mapping, nil
}

// replaceWithPrivate moves the contents of a file's mapping into ordinary memory at the same address.
// It goes a little at a time, so that it needs no room for a second copy.
func replaceWithPrivate(mapping []byte, descriptor, offset int) {
	saved := make([]byte, min(len(mapping), hugePageBytes))
	for part := range slices.Chunk(mapping, len(saved)) {
		copy(saved, part)
		const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_FIXED | unix.MAP_NORESERVE
		if _, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&part[0]), uintptr(len(part)), unix.PROT_READ|unix.PROT_WRITE, flags); err != nil {
			panic(fmt.Errorf("taking memory back from the neighbors: %w", err))
		}
		_ = discard(descriptor, extent{offset, len(part)})
		_ = unix.Madvise(part, unix.MADV_HUGEPAGE)
		offset += copy(part, saved)
	}
}

var hugePagesAllowed = sync.OnceValue(func() bool {
	setting, err := os.ReadFile("/sys/kernel/mm/transparent_hugepage/enabled")
	return err == nil && !bytes.Contains(setting, []byte("[never]"))
})

// takeHugePages gives a new block what ordinary memory gets by MADV_HUGEPAGE, which most hosts ignore for shared memory.
// The kernel collapses only a range that has a page already. Whatever it declines is left to small pages.
func takeHugePages(mapping []byte) {
	for ; len(mapping) >= hugePageBytes && hugePagesAllowed(); mapping = mapping[hugePageBytes:] {
		if unix.Madvise(mapping[:pageBytes], unix.MADV_POPULATE_WRITE) != nil || unix.Madvise(mapping[:hugePageBytes], unix.MADV_COLLAPSE) != nil {
			return
		}
	}
}

func unmap(mapping []byte) {
	if len(mapping) > 0 {
		_ = unix.MunmapPtr(unsafe.Pointer(&mapping[0]), uintptr(len(mapping)))
	}
}

// SendFile passes a file and a short message to ReceiveFile.
func SendFile(conn *net.UnixConn, descriptor int, message []byte) error {
	_, _, err := conn.WriteMsgUnix(message, unix.UnixRights(descriptor), nil)
	return err
}

// ReceiveFile fills message, and returns a file that cannot shrink, and its size. Close it with forkguard.Close.
func ReceiveFile(conn *net.UnixConn, message []byte) (descriptor, bytes int, err error) {
	control := make([]byte, unix.CmsgSpace(4))
	messageBytes, controlBytes, flags, _, err := conn.ReadMsgUnix(message, control)
	if err != nil {
		return -1, 0, err
	}
	var descriptors []int
	if messages, _ := unix.ParseSocketControlMessage(control[:controlBytes]); len(messages) == 1 {
		descriptors, _ = unix.ParseUnixRights(&messages[0])
	}
	for _, descriptor := range descriptors {
		forkguard.Add(descriptor)
	}
	if len(descriptors) == 1 && messageBytes == len(message) {
		var file unix.Stat_t
		seals, err := unix.FcntlInt(uintptr(descriptors[0]), unix.F_GET_SEALS, 0)
		if err == nil && seals&unix.F_SEAL_SHRINK != 0 && unix.Fstat(descriptors[0], &file) == nil {
			return descriptors[0], int(file.Size), nil
		}
	}
	for _, descriptor := range descriptors {
		forkguard.Close(descriptor)
	}
	if len(descriptors) == 0 && flags&unix.MSG_CTRUNC != 0 {
		return -1, 0, fmt.Errorf("receiving shared memory: %w", unix.EMFILE)
	}
	return -1, 0, errors.New("no sealed shared memory was passed")
}

package tcp

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport/seal"
	"github.com/gradwire/gradwire/core/wire"
)

// A subflow keeps its frames plain, and seals them only as the socket takes them. So the sealed bytes stay in cache, and
// what a new connection sends again is sealed under that connection's keys.

const (
	maxVectors = 64
	// sealedBytes is the size of each direction's buffer of records: one chunk, with its header and their overhead.
	sealedBytes = wire.MaxPayloadBytes + 16<<10
)

// records are the two streams of a sealed connection. Both are nil for any other.
type records struct {
	writer *seal.Writer
	reader *seal.Reader
}

func (r records) unsent() bool { return r.writer != nil && len(r.writer.Pending()) > 0 }

// unopened reports bytes that can be read although the socket will not say so.
func (r records) unopened() bool { return r.reader != nil && r.reader.Ready() }

// use makes fresh the subflow's connection, and forgets the records of the last.
func (f *subflow) use(fresh connection) {
	f.connection = fresh
	if fresh.secrets != nil {
		f.records = records{
			writer: seal.NewWriter(fresh.secrets.Send, f.sealed[:sealedBytes]),
			reader: seal.NewReader(fresh.secrets.Receive, f.sealed[sealedBytes:]),
		}
	}
}

// The system calls below cannot block, so they need not tell Go's scheduler, which would hand our processor to another thread.

// fetch reads the socket once.
func (f *subflow) fetch(space []byte) int {
	count, _, errno := unix.RawSyscall(unix.SYS_READ, uintptr(f.socket), uintptr(unsafe.Pointer(&space[0])), uintptr(len(space)))
	switch {
	case errno == unix.EAGAIN:
		f.readable = false
	case errno == unix.EINTR:
	case errno != 0 || count == 0:
		f.drop()
		f.readable = false
	default:
		f.readable = int(count) == len(space) || f.dropped // nothing will tell of the rest
		return int(count)
	}
	return 0
}

// take puts the peer's next plain bytes in space, which must have room for a record if the connection is sealed.
func (f *subflow) take(space []byte) (int, error) {
	reader := f.records.reader
	if reader == nil {
		return f.fetch(space), nil
	}
	if !reader.Ready() {
		reader.Received(f.fetch(reader.Space()))
	}
	return reader.Next(space)
}

// write gives the socket as much of the unwritten segments as one call will take.
func (f *subflow) write() unix.Errno {
	if f.records.writer != nil {
		return f.writeSealed()
	}
	f.vectors = f.vectors[:0]
	for part := range f.unwrittenParts {
		f.addVector(part)
		if len(f.vectors) == maxVectors {
			break
		}
	}
	written, errno := f.writeVectors()
	f.advance(written)
	return errno
}

func (f *subflow) writeSealed() unix.Errno {
	writer := f.records.writer
	if !f.records.unsent() {
		sealed := 0
		for part := range f.unwrittenParts {
			taken := writer.Add(part)
			sealed += taken
			if taken < len(part) {
				break
			}
		}
		f.advance(sealed)
	}
	f.vectors = f.vectors[:0]
	f.addVector(writer.Pending())
	written, errno := f.writeVectors()
	writer.Sent(written)
	return errno
}

func (f *subflow) addVector(part []byte) {
	vector := unix.Iovec{Base: &part[0]}
	vector.SetLen(len(part))
	f.vectors = append(f.vectors, vector)
}

func (f *subflow) writeVectors() (int, unix.Errno) {
	message := unix.Msghdr{Iov: &f.vectors[0]}
	message.SetIovlen(len(f.vectors))
	written, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(f.socket), uintptr(unsafe.Pointer(&message)), unix.MSG_NOSIGNAL)
	clear(f.vectors) // keep no pointer into memory that its owner may free
	if errno != 0 {
		return 0, errno
	}
	return int(written), 0
}

// say writes a few bytes that are in no segment, when nothing is half written. It reports whether the socket took them all.
func (f *subflow) say(bytes []byte) bool {
	if writer := f.records.writer; writer != nil {
		writer.Add(bytes)
		bytes = writer.Pending()
		writer.Sent(len(bytes))
	}
	count, _ := unix.SendmsgN(f.socket, bytes, nil, nil, unix.MSG_NOSIGNAL)
	return count == len(bytes)
}

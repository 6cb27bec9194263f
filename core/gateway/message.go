// Package gateway is how readers talk to a job's processes, and to each other: one request after another on a connection,
// each with one reply. It runs on goroutines of its own, apart from the loops and their links.
//
// Its invariants:
//   - A reader's key opens nothing but a gateway, and no handler of a gateway changes stored state.
//   - A reader that is slow, frozen or gone holds up only its own goroutine, and a bounded amount of memory.
//   - Every request is answered within about LongestWait, so a longer silence means that the host is in trouble.
package gateway

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"reflect"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

// The limits of a message. Each holds for its fields, and again for its data.
const (
	MaxRequestBytes = 256 << 10
	MaxReplyBytes   = 4 << 20
)

// LongestWait bounds how long a handler may wait for something to happen.
const LongestWait = time.Second

// writeBytes is how much of a message must leave within each deadline.
const writeBytes = 512 << 10

// NotHere is the error of a request that may succeed later, or at another process.
type NotHere struct{ Reason string }

func (e *NotHere) Error() string { return e.Reason }

// A message is the lengths of its envelope and its data, and then both.
type envelope struct {
	// Kind is the name of a request's type. A reply has none.
	Kind    string          `json:"kind,omitempty"`
	Fields  json.RawMessage `json:"fields,omitempty"`
	Failure *status.Error   `json:"failure,omitempty"`
	NotHere *NotHere        `json:"not_here,omitempty"`
}

const lengthsBytes = 8

func kindOf(request reflect.Type) string {
	if request.Kind() == reflect.Pointer {
		request = request.Elem()
	}
	return request.Name()
}

// opening is a reader's first message. The reply to it is whether the rest is plain.
type opening struct {
	HostID     string
	Ports      transport.Ports
	Encryption string
}

// Traffic counts messages' bytes. It is safe for concurrent use.
type Traffic struct{ Sent, Received atomic.Uint64 }

// stream carries messages. It fails once it has made no progress for its patience, unless that is zero.
type stream struct {
	socket                      *transport.Socket
	plain                       bool
	input                       *bufio.Reader
	readPatience, writePatience time.Duration
	traffic                     *Traffic
	// sending is set while a message is being written. Any goroutine may read it.
	sending atomic.Bool
}

func newStream(socket *transport.Socket, patience time.Duration, traffic *Traffic) *stream {
	s := &stream{socket: socket, readPatience: patience, writePatience: patience, traffic: traffic}
	s.input = bufio.NewReader(s)
	return s
}

func deadline(patience time.Duration) time.Time {
	if patience == 0 {
		return time.Time{}
	}
	return time.Now().Add(patience)
}

func (s *stream) Read(into []byte) (count int, err error) {
	_ = s.socket.SetReadDeadline(deadline(s.readPatience))
	if s.plain {
		count, err = s.socket.Conn.Read(into)
	} else {
		count, err = s.socket.Read(into)
	}
	s.traffic.Received.Add(uint64(count))
	return count, err
}

// encodeHead gives what precedes a message's data.
func encodeHead(outer envelope, fields any, data [][]byte) (head []byte, err error) {
	if outer.Fields, err = json.Marshal(fields); err != nil {
		return nil, err
	}
	encoded, _ := json.Marshal(outer) // plain data
	head = binary.LittleEndian.AppendUint32(make([]byte, 0, lengthsBytes+len(encoded)), uint32(len(encoded)))
	return append(binary.LittleEndian.AppendUint32(head, uint32(totalBytes(data))), encoded...), nil
}

func (s *stream) send(outer envelope, fields any, data [][]byte) error {
	head, err := encodeHead(outer, fields, data)
	if err != nil {
		return err
	}
	return s.sendEncoded(head, data)
}

func (s *stream) sendEncoded(head []byte, data [][]byte) error {
	s.sending.Store(true)
	defer s.sending.Store(false)
	batch := net.Buffers{head}
	for _, whole := range data {
		for piece := range slices.Chunk(whole, writeBytes) {
			if totalBytes(batch) >= writeBytes {
				if err := s.write(batch); err != nil {
					return err
				}
				batch = nil
			}
			batch = append(batch, piece)
		}
	}
	return s.write(batch)
}

// isStalled reports whether a message is being written, and the peer has taken nothing for a while. It asks the kernel, since
// a write to a slow link returns only once much of the socket's buffer has drained. Any goroutine may call it.
func (s *stream) isStalled(after time.Duration) bool {
	if !s.sending.Load() {
		return false
	}
	stalled := true
	if conn, is := s.socket.Conn.(syscall.Conn); is {
		if raw, err := conn.SyscallConn(); err == nil {
			_ = raw.Control(func(descriptor uintptr) {
				if info, err := unix.GetsockoptTCPInfo(int(descriptor), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
					stalled = time.Duration(max(info.Last_data_sent, info.Last_ack_recv))*time.Millisecond > after
				}
			})
		}
	}
	return stalled
}

func totalBytes(pieces [][]byte) (bytes int) {
	for _, piece := range pieces {
		bytes += len(piece)
	}
	return bytes
}

func (s *stream) write(batch net.Buffers) error {
	_ = s.socket.SetWriteDeadline(deadline(s.writePatience))
	var to io.Writer = s.socket
	if s.plain {
		to = s.socket.Conn
	}
	count, err := batch.WriteTo(to)
	s.traffic.Sent.Add(uint64(count))
	return err
}

// receive reads a message whose data goes in into, if that has the capacity.
func (s *stream) receive(limit int, into []byte) (outer envelope, data []byte, err error) {
	var lengths [lengthsBytes]byte
	if _, err := io.ReadFull(s.input, lengths[:]); err != nil {
		return outer, nil, err
	}
	envelopeBytes, dataBytes := int(binary.LittleEndian.Uint32(lengths[:])), int(binary.LittleEndian.Uint32(lengths[4:]))
	if max(envelopeBytes, dataBytes) > limit {
		return outer, nil, wire.Malformed("a message between a reader and its host is over the limit of %d bytes", limit)
	}
	encoded := make([]byte, envelopeBytes)
	if cap(into) < dataBytes {
		into = make([]byte, dataBytes)
	}
	data = into[:dataBytes]
	_, err = io.ReadFull(s.input, encoded)
	if err == nil {
		_, err = io.ReadFull(s.input, data)
	}
	if err == nil && json.Unmarshal(encoded, &outer) != nil {
		err = wire.Malformed("a message between a reader and its host has no envelope")
	}
	return outer, data, err
}

func envelopeOf(failure error) envelope {
	if elsewhere, ok := errors.AsType[*NotHere](failure); ok {
		return envelope{NotHere: elsewhere}
	}
	return envelope{Failure: status.From(failure)}
}

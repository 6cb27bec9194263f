// Package wire defines the bytes that nodes exchange on data links. Everything is little-endian.
package wire

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/core/base/status"
)

// Protocol is the version of every format that crosses a connection. The handshake compares it.
const Protocol = 4

// Limits on a frame. A receiver checks them before it sets memory aside.
const (
	HeaderBytes     = 64
	MaxMetaBytes    = 32 << 10
	MaxPayloadBytes = 256 << 10
	// MaxFrameBytes leaves room for padding each part to 64 bytes.
	MaxFrameBytes = HeaderBytes + MaxMetaBytes + MaxPayloadBytes
)

// Service selects the handler that a frame is given to.
type Service uint8

// The services.
const (
	ServiceLink Service = iota // a transport's own frames, never handed up
	ServiceLoop
	ServiceCollective
	ServiceKeyServer
	ServiceKeyWorker
	ServiceReplica
	ServiceCount
)

// Header addresses a frame. A service leaves the fields that it has no use for at zero.
type Header struct {
	// Sequence numbers a link's frames, and Acknowledged is the last that the sender has consumed.
	// Transports that hold on to sent memory set both.
	Sequence, Acknowledged uint32

	Service  Service
	Kind     uint8
	Flags    uint16
	Priority int32
	Group    uint64
	Ticket   uint64 // the operation that replies are addressed to
	Key      uint32
	Chunk    uint32
	Turn     uint64
	Step     uint32
	// Partition is the one that holds the state which the frame is about, in the partition map of Epoch.
	Partition uint32
	Epoch     uint16
}

// Frame is one message: a header, encoded fields, and tensor data that is aligned on arrival.
type Frame struct {
	Header
	Meta    []byte
	Payload []byte
}

// Extent locates a frame's parts within its encoding.
type Extent struct {
	metaBytes, payloadBytes int
	PayloadStart, End       int
}

// Measure lays out a frame whose parts are padded to alignment, a power of two from 8 to 64.
func Measure(metaBytes, payloadBytes, alignment int) Extent {
	start := HeaderBytes + (metaBytes+alignment-1)&-alignment
	return Extent{metaBytes, payloadBytes, start, start + (payloadBytes+alignment-1)&-alignment}
}

// PayloadBytes is the length of the payload, without its padding.
func (e Extent) PayloadBytes() int { return e.payloadBytes }

// WithoutPayload is the extent of the same frame, if its payload travels apart.
func (e Extent) WithoutPayload() Extent {
	return Extent{e.metaBytes, 0, e.PayloadStart, e.PayloadStart}
}

// SequenceOffset is where an encoded header has Sequence, which Acknowledged follows.
const SequenceOffset = 8

// PutHeader encodes the header and the lengths into the first HeaderBytes of out.
func (f *Frame) PutHeader(out []byte) {
	_ = out[HeaderBytes-1]
	order := binary.LittleEndian
	order.PutUint32(out[0:], uint32(len(f.Payload)))
	order.PutUint16(out[4:], uint16(len(f.Meta)))
	order.PutUint16(out[6:], f.Epoch)
	order.PutUint32(out[SequenceOffset:], f.Sequence)
	order.PutUint32(out[12:], f.Acknowledged)
	out[16], out[17] = byte(f.Service), f.Kind
	order.PutUint16(out[18:], f.Flags)
	order.PutUint32(out[20:], uint32(f.Priority))
	order.PutUint64(out[24:], f.Group)
	order.PutUint64(out[32:], f.Ticket)
	order.PutUint32(out[40:], f.Key)
	order.PutUint32(out[44:], f.Chunk)
	order.PutUint64(out[48:], f.Turn)
	order.PutUint32(out[56:], f.Step)
	order.PutUint32(out[60:], f.Partition)
}

// ReadExtent reads the lengths from a header, and refuses those over the limits.
func ReadExtent(header []byte, alignment int) (Extent, error) {
	payloadBytes, metaBytes := binary.LittleEndian.Uint32(header[0:]), binary.LittleEndian.Uint16(header[4:])
	if payloadBytes > MaxPayloadBytes || metaBytes > MaxMetaBytes {
		return Extent{}, Malformed("a frame claims %d bytes of fields and %d of data", metaBytes, payloadBytes)
	}
	return Measure(int(metaBytes), int(payloadBytes), alignment), nil
}

// Parse fills f from a whole encoded frame. Meta and Payload point into encoded.
func (f *Frame) Parse(encoded []byte, extent Extent) {
	_ = encoded[HeaderBytes-1]
	order := binary.LittleEndian
	f.Header = Header{
		Sequence: order.Uint32(encoded[SequenceOffset:]), Acknowledged: order.Uint32(encoded[12:]),
		Service: Service(encoded[16]), Kind: encoded[17], Flags: order.Uint16(encoded[18:]),
		Priority: int32(order.Uint32(encoded[20:])), Group: order.Uint64(encoded[24:]),
		Ticket: order.Uint64(encoded[32:]), Key: order.Uint32(encoded[40:]), Chunk: order.Uint32(encoded[44:]),
		Turn: order.Uint64(encoded[48:]), Step: order.Uint32(encoded[56:]), Partition: order.Uint32(encoded[60:]),
		Epoch: order.Uint16(encoded[6:]),
	}
	f.Meta = encoded[HeaderBytes : HeaderBytes+extent.metaBytes]
	f.Payload = encoded[extent.PayloadStart : extent.PayloadStart+extent.payloadBytes]
}

// Malformed reports bytes from an authenticated peer that break the protocol.
func Malformed(format string, arguments ...any) error {
	return status.Errorf(status.Internal, "protocol violation: "+format, arguments...)
}

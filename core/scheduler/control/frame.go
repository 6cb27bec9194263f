package control

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

type frameKind uint8

const (
	// A greeting follows the handshake, each way. Its number is the session, or 0 to ask for a new one.
	// The scheduler's has a body, a card.
	greeting frameKind = iota + 1
	// A data frame holds a message as JSON. Its number counts the session's earlier messages.
	dataFrame
	heartbeat
	// A farewell ends the session, and is answered by another. Its body says why, if the scheduler dropped the node.
	farewell
	// A redirect answers a greeting with a card, in place of a voter that does not lead.
	redirect
	// An invitation opens a connection to whoever holds the rendezvous, and has the card of a job that is running.
	invitation
	// A call opens a connection from one voter to another. Its number is the callee's ID, its acknowledgement the
	// caller's, and its body the caller's address. A greeting accepts it, and a farewell says that the callee is not there.
	call
	// A packet follows a call, and is raft's.
	packet
)

// A header is the kind, the body's length in 4 bytes, and the number and the acknowledgement in 8 each.
const headerBytes = 21

// maxFarewellBytes is also the most that is read in answer to a greeting.
const maxFarewellBytes = 4 << 10

type frame struct {
	kind   frameKind
	number uint64
	// received counts the messages that the frame's sender has, and so acknowledges them.
	received uint64
	body     []byte
}

// errProtocol marks the errors that a new connection would not cure.
var errProtocol = errors.New("it broke the control protocol")

func violation(format string, arguments ...any) error {
	return fmt.Errorf("%w: %s", errProtocol, fmt.Sprintf(format, arguments...))
}

func newFarewell(cause string) frame {
	return frame{kind: farewell, body: []byte(cause[:min(len(cause), maxFarewellBytes)])}
}

// farewellError is the error that a farewell stands for.
func (f frame) farewellError() error {
	if len(f.body) == 0 {
		return errHungUp
	}
	return fmt.Errorf("%w: %s", ErrDropped, f.body)
}

func (f frame) appendTo(encoded []byte) []byte {
	encoded = binary.LittleEndian.AppendUint32(append(encoded, byte(f.kind)), uint32(len(f.body)))
	encoded = binary.LittleEndian.AppendUint64(encoded, f.number)
	encoded = binary.LittleEndian.AppendUint64(encoded, f.received)
	return append(encoded, f.body...)
}

func (f frame) writeTo(writer io.Writer) error {
	_, err := writer.Write(f.appendTo(nil))
	return err
}

// readFrame asks for the limit on the body once the header is here, since it may change during the wait.
func readFrame(reader io.Reader, maxBodyBytes func() int) (frame, error) {
	var header [headerBytes]byte
	if _, err := io.ReadFull(reader, header[:]); err != nil {
		return frame{}, err
	}
	f := frame{kind: frameKind(header[0]), number: binary.LittleEndian.Uint64(header[5:]), received: binary.LittleEndian.Uint64(header[13:])}
	if f.kind < greeting || f.kind > packet {
		return frame{}, violation("a frame of unknown kind %d", f.kind)
	}
	length := int64(binary.LittleEndian.Uint32(header[1:]))
	if limit := maxBodyBytes(); length > int64(limit) {
		return frame{}, violation("a message of %d bytes, over the limit of %d", length, limit)
	}
	var err error
	f.body, err = readBody(reader, length)
	return f, err
}

// readBody lets a large body grow as bytes arrive, not by what its length claims.
func readBody(reader io.Reader, length int64) ([]byte, error) {
	if length <= maxFarewellBytes {
		body := make([]byte, length)
		_, err := io.ReadFull(reader, body)
		return body, err
	}
	var body bytes.Buffer
	_, err := io.CopyN(&body, reader, length)
	return body.Bytes(), err
}

// readGreeting reads the first frame of either end. It turns a farewell into its error.
func readGreeting(reader io.Reader) (frame, error) {
	f, err := readFrame(reader, func() int { return maxFarewellBytes })
	switch {
	case err != nil || f.kind == greeting || f.kind == redirect || f.kind == invitation || f.kind == call:
		return f, err
	case f.kind == farewell:
		return f, f.farewellError()
	}
	return f, violation("a frame of kind %d in place of a greeting", f.kind)
}

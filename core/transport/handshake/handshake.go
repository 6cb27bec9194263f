// Package handshake opens every connection with TLS 1.3, in which both ends prove a key that is derived from the
// job's token and ID.
//
//	dialer   → hello: magic, protocol, and the job that it expects or zeros
//	listener → hello: magic, protocol, and its job
//	TLS, with the dialer as its server
//
// A reader's hello has a magic of its own, and its connection proves the keys of readers.go.
//
// TLS has its server prove itself first. So a stranger who dials learns nothing to test guesses of the token against,
// and the listener's first TLS message can follow its hello without waiting.
package handshake

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
)

const (
	magic      = "GRADWIRE"
	helloBytes = len(magic) + 4 + len(JobID{})
)

// Errors of a Dial that reached something other than its own job.
var (
	ErrNotGradwire = errors.New("what listens there is not gradwire")
	ErrOtherJob    = errors.New("another gradwire job listens there")
)

// JobID tells apart jobs that share a token. Its scheduler draws it.
type JobID [16]byte

// NewJobID draws a random ID.
func NewJobID() (id JobID) {
	_, _ = rand.Read(id[:]) // cannot fail
	return id
}

func newHello(job JobID) []byte { return helloOf(magic, job) }

func helloOf(own string, job JobID) []byte {
	return append(binary.LittleEndian.AppendUint32([]byte(own), wire.Protocol), job[:]...)
}

func isReader(hello []byte) bool { return bytes.HasPrefix(hello, []byte(readerMagic)) }

func parseHello(hello []byte) (JobID, error) {
	if !bytes.HasPrefix(hello, []byte(magic)) && !isReader(hello) {
		return JobID{}, ErrNotGradwire
	}
	if protocol := binary.LittleEndian.Uint32(hello[len(magic):]); protocol != wire.Protocol {
		return JobID{}, status.Errorf(status.Config, "it speaks gradwire protocol %d and this process speaks %d; "+
			"install the same gradwire release everywhere", protocol, wire.Protocol)
	}
	return JobID(hello[len(magic)+4:]), nil
}

// Dial secures a new connection, within the deadline that the caller set on it, and returns the
// listener's job. If expected is not zero, any other job is refused before anything is proved.
func Dial(socket *transport.Socket, token string, expected JobID) (JobID, error) {
	job, err := greet(socket, magic, expected)
	if err != nil {
		return JobID{}, err
	}
	identity, err := newIdentity(token, job)
	if err != nil {
		return JobID{}, err
	}
	return job, secure(socket, dialer, identity)
}

// greet is the dialer's side of the hellos.
func greet(socket *transport.Socket, own string, expected JobID) (JobID, error) {
	if _, err := socket.Write(helloOf(own, expected)); err != nil {
		return JobID{}, err
	}
	hello := make([]byte, helloBytes)
	count, err := io.ReadFull(socket, hello)
	if !strings.HasPrefix(magic, string(hello[:min(count, len(magic))])) {
		return JobID{}, ErrNotGradwire // another service's greeting may be shorter than a hello
	}
	if err != nil {
		return JobID{}, err
	}
	job, err := parseHello(hello)
	if err == nil && expected != (JobID{}) && job != expected {
		return JobID{}, ErrOtherJob
	}
	return job, err
}

package handshake

import (
	"bytes"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/transport"
)

// script is a peer that says the same whatever it hears.
type script struct {
	net.Conn
	*bytes.Reader
}

func (s script) Read(data []byte) (int, error)       { return s.Reader.Read(data) }
func (script) Write(data []byte) (int, error)        { return len(data), nil }
func (script) SetDeadline(time.Time) error           { return nil }
func (script) Close() error                          { return nil }
func (script) SyscallConn() (syscall.RawConn, error) { return nil, syscall.EINVAL }

// FuzzHandshake requires both ends to refuse a peer without the token, having read only a bounded amount.
func FuzzHandshake(f *testing.F) {
	gate := newGate()
	f.Add([]byte("SSH-2.0-OpenSSH\r\n"))
	f.Add(append(newHello(JobID{}), bytes.Repeat([]byte{1}, 200)...))
	// A handshake message that claims 60,000 bytes, in records of 1,000.
	f.Add(append(newHello(JobID{}), bytes.Repeat(append([]byte{22, 3, 3, 3, 232, 1, 0, 234, 96}, make([]byte, 996)...), 9)...))
	recorded := record(f, gate, JobID{})
	f.Add(recorded.written)
	f.Add(recorded.read)
	f.Fuzz(func(t *testing.T, said []byte) {
		dialer, listener := script{Reader: bytes.NewReader(said)}, script{Reader: bytes.NewReader(said)}
		if gate.Admit(transport.Guard(dialer)) == nil {
			t.Error("the dialer was admitted")
		}
		if _, err := Dial(transport.Guard(listener), token, JobID{}); err == nil {
			t.Error("the listener was trusted")
		}
		if read := len(said) - min(dialer.Len(), listener.Len()); read > helloBytes+maxStrangerBytes+recordHeaderBytes {
			t.Errorf("%d bytes were read from a stranger", read)
		}
	})
}

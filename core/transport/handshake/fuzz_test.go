package handshake

import (
	"bytes"
	"net"
	"testing"
	"time"
)

// script is a peer that says the same whatever it hears.
type script struct {
	net.Conn
	*bytes.Reader
}

func (s script) Read(data []byte) (int, error) { return s.Reader.Read(data) }
func (script) Write(data []byte) (int, error)  { return len(data), nil }
func (script) SetDeadline(time.Time) error     { return nil }
func (script) Close() error                    { return nil }

// FuzzHandshake requires both ends to refuse a peer without the token, having read only a fixed amount.
func FuzzHandshake(f *testing.F) {
	f.Add([]byte("SSH-2.0-OpenSSH\r\n"))
	f.Add(append(newHello(), bytes.Repeat([]byte{1}, 200)...))
	f.Fuzz(func(t *testing.T, said []byte) {
		dialer, listener := script{Reader: bytes.NewReader(said)}, script{Reader: bytes.NewReader(said)}
		if newGate().Admit(dialer) == nil {
			t.Error("the dialer was admitted")
		}
		if _, err := Dial(listener, token, JobID{}); err == nil {
			t.Error("the listener was trusted")
		}
		if read := len(said) - min(dialer.Len(), listener.Len()); read > 128 {
			t.Errorf("%d bytes were read from a stranger", read)
		}
	})
}

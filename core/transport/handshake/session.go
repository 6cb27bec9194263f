package handshake

import (
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/seal"
)

const (
	// maxStrangerBytes is the most that is read from a peer that has yet to prove itself. A real one sends under 1 KiB.
	maxStrangerBytes  = 4 << 10
	recordHeaderBytes = 5
	badCertificate    = tls.AlertError(42)
)

var errTalkative = fmt.Errorf("it sent over %d bytes without proving the token", maxStrangerBytes)

type side int

const (
	dialer side = iota
	listener
)

// secure runs TLS on socket, and has the socket use it from then on.
func secure(socket *transport.Socket, own side, identity *tls.Config) error {
	records := &recordConn{Conn: socket.Conn, stranger: true}
	begin := tls.Client
	if own == dialer {
		begin = tls.Server
	}
	conn := begin(records, identity)
	if err := conn.Handshake(); err != nil {
		if alert, ok := errors.AsType[*net.OpError](err); ok && alert.Err.Error() == badCertificate.Error() {
			return errOtherToken
		}
		return err
	}
	records.stranger = false
	socket.Secure(&session{Conn: conn, own: own, exported: map[string]bool{}})
	return nil
}

// recordConn never reads past the end of a TLS record. crypto/tls would read ahead, and so swallow the first bytes
// of a link that takes the connection over.
type recordConn struct {
	net.Conn
	header     [recordHeaderBytes]byte
	headerRead int
	bodyLeft   int

	stranger  bool
	readBytes int // from the stranger
}

func (c *recordConn) Read(into []byte) (count int, err error) {
	if c.bodyLeft > 0 {
		count, err = c.Conn.Read(into[:min(len(into), c.bodyLeft)])
		c.bodyLeft -= count
		return count, err
	}
	count, err = c.Conn.Read(into[:min(len(into), recordHeaderBytes-c.headerRead)])
	c.headerRead += copy(c.header[c.headerRead:], into[:count])
	if c.headerRead < recordHeaderBytes {
		return count, err
	}
	c.headerRead = 0
	c.bodyLeft = int(binary.BigEndian.Uint16(c.header[3:]))
	if c.stranger {
		c.readBytes += recordHeaderBytes + c.bodyLeft
		if c.readBytes > maxStrangerBytes {
			return 0, errTalkative
		}
	}
	return count, err
}

// session implements transport.Session.
type session struct {
	*tls.Conn
	own      side
	exported map[string]bool
}

// Read tells a connection that ended from one whose bytes were changed, in either direction.
func (s *session) Read(into []byte) (int, error) {
	count, err := s.Conn.Read(into)
	_, fromSystem := errors.AsType[*os.SyscallError](err)
	if err == nil || fromSystem || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) ||
		errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded) {
		return count, err
	}
	return count, fmt.Errorf("%w (%w)", seal.ErrAltered, err)
}

func (s *session) Export(purpose string) (seal.Secrets, error) {
	if s.exported[purpose] {
		return seal.Secrets{}, fmt.Errorf("this connection's secrets for %s are already in use", purpose)
	}
	s.exported[purpose] = true
	state := s.ConnectionState()
	both, err := state.ExportKeyingMaterial("EXPERIMENTAL gradwire link", []byte(purpose), 2*len(seal.Secret{}))
	if err != nil {
		return seal.Secrets{}, err
	}
	fromDialer, fromListener := seal.Secret(both), seal.Secret(both[len(seal.Secret{}):])
	if s.own == dialer {
		return seal.Secrets{Send: fromDialer, Receive: fromListener}, nil
	}
	return seal.Secrets{Send: fromListener, Receive: fromDialer}, nil
}

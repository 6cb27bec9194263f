package handshake

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/status"
)

const token = "a secret that is easy to spot"

func newGate() *Gate { return &Gate{Token: token, Job: NewJobID(), Timeout: time.Minute} }

// connect runs serve on one end of a new loopback connection, and returns the other end and serve's result.
func connect(t *testing.T, serve func(net.Conn) error) (net.Conn, <-chan error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	dialed, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	accepted, err := listener.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = dialed.Close(), accepted.Close() })
	_ = dialed.SetDeadline(time.Now().Add(20 * time.Second))
	outcome := make(chan error, 1)
	go func() { outcome <- serve(accepted) }()
	return dialed, outcome
}

type recorder struct {
	net.Conn
	written, read []byte
}

func (r *recorder) Write(data []byte) (int, error) {
	r.written = append(r.written, data...)
	return r.Conn.Write(data)
}

func (r *recorder) Read(data []byte) (int, error) {
	count, err := r.Conn.Read(data)
	r.read = append(r.read, data[:count]...)
	return count, err
}

func record(t *testing.T, gate *Gate, expected JobID) *recorder {
	conn, admitted := connect(t, gate.Admit)
	session := &recorder{Conn: conn}
	job, err := Dial(session, token, expected)
	if err = errors.Join(err, <-admitted); err != nil || job != gate.Job {
		t.Fatalf("job %x, want %x: %v", job, gate.Job, err)
	}
	return session
}

func TestTheTokenNeverCrossesTheWire(t *testing.T) {
	gate := newGate()
	for _, expected := range []JobID{{}, gate.Job} {
		session := record(t, gate, expected)
		if bytes.Contains(append(session.written, session.read...), []byte(token[:8])) {
			t.Error("the token was sent")
		}
	}
}

func TestARecordedSessionIsUselessToEitherSide(t *testing.T) {
	gate := newGate()
	session := record(t, gate, JobID{})
	conn, admitted := connect(t, gate.Admit)
	_, _ = conn.Write(session.written)
	if err := <-admitted; status.CodeOf(err) != status.Auth {
		t.Errorf("a replayed dialer got %v", err)
	}
	conn, _ = connect(t, func(conn net.Conn) error { _, err := conn.Write(session.read); return err })
	if _, err := Dial(conn, token, JobID{}); status.CodeOf(err) != status.Auth {
		t.Errorf("a replayed listener got %v", err)
	}
}

func TestAWrongTokenFailsBothEnds(t *testing.T) {
	conn, admitted := connect(t, newGate().Admit)
	_, err := Dial(conn, "another", JobID{})
	if status.CodeOf(err) != status.Auth || !strings.Contains(err.Error(), "GRADWIRE_TOKEN") || status.CodeOf(<-admitted) != status.Auth {
		t.Errorf("got %v", err)
	}
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("the connection was not closed: %v", err)
	}
}

func TestAnotherJobGetsNoProof(t *testing.T) {
	conn, _ := connect(t, newGate().Admit)
	session := &recorder{Conn: conn}
	if _, err := Dial(session, token, NewJobID()); !errors.Is(err, ErrOtherJob) || len(session.written) != helloBytes {
		t.Errorf("sent %d bytes and got %v", len(session.written), err)
	}
}

func TestAnotherProtocolIsNamedAtBothEnds(t *testing.T) {
	future := newHello()
	future[len(magic)] = 99
	conn, admitted := connect(t, newGate().Admit)
	challenge, err := exchange(conn, future, helloBytes)
	if err != nil || checkHello(challenge) != nil {
		t.Errorf("the listener did not tell its version: %v", err)
	}
	conn, _ = connect(t, func(conn net.Conn) error { _, err := conn.Write(append(future, make([]byte, 16)...)); return err })
	_, err = Dial(conn, token, JobID{})
	for _, err := range []error{err, <-admitted} {
		if status.CodeOf(err) != status.Config || !strings.Contains(err.Error(), "protocol 99") {
			t.Errorf("got %v", err)
		}
	}
}

func TestJunkGetsNoAnswer(t *testing.T) {
	conn, admitted := connect(t, newGate().Admit)
	_, _ = io.WriteString(conn, "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
	if answer, _ := io.ReadAll(conn); len(answer) > 0 || !errors.Is(<-admitted, ErrNotGradwire) {
		t.Errorf("it answered %q, or gave another error", answer)
	}
}

func TestDialingAnotherServiceSaysSo(t *testing.T) {
	for greeting, want := range map[string]error{
		"SSH-2.0-test\r\n": ErrNotGradwire,
		strings.Repeat("HTTP/1.1 400 Bad Request\r\n", 3): ErrNotGradwire,
		"":        io.EOF,
		magic[:4]: io.ErrUnexpectedEOF,
	} {
		conn, _ := connect(t, func(conn net.Conn) error {
			_, _ = io.ReadFull(conn, make([]byte, helloBytes))
			_, _ = io.WriteString(conn, greeting)
			return conn.Close()
		})
		if _, err := Dial(conn, token, JobID{}); !errors.Is(err, want) {
			t.Errorf("%q: got %v, want %v", greeting, err, want)
		}
	}
}

func TestASilentClientTimesOut(t *testing.T) {
	gate := newGate()
	gate.Timeout = time.Millisecond
	if _, admitted := connect(t, gate.Admit); !errors.Is(<-admitted, os.ErrDeadlineExceeded) {
		t.Error("it did not time out")
	}
}

func TestSilentClientsCannotLockOutARealOne(t *testing.T) {
	gate := newGate()
	outcomes := make([]<-chan error, MaxPending)
	for i := range outcomes {
		var conn net.Conn
		conn, outcomes[i] = connect(t, gate.Admit)
		if _, err := exchange(conn, newHello(), 1); err != nil { // an answer shows that it is pending
			t.Fatal(err)
		}
	}
	record(t, gate, gate.Job)
	if err := <-outcomes[0]; !errors.Is(err, net.ErrClosed) || len(outcomes[1]) > 0 {
		t.Errorf("the oldest alone should have been evicted: %v", err)
	}
	gate.Close()
	_, late := connect(t, gate.Admit)
	for _, outcome := range append(outcomes[1:], late) {
		if err := <-outcome; !errors.Is(err, net.ErrClosed) {
			t.Fatalf("after Close: %v", err)
		}
	}
}

func TestSilentClientsDoNotCutOffASlowHandshake(t *testing.T) {
	gate, hello := newGate(), newHello()
	defer gate.Close()
	slow, admitted := connect(t, gate.Admit)
	challenge, err := exchange(slow, hello, helloBytes+len(gate.Job))
	if err != nil {
		t.Fatal(err)
	}
	evicted := make(chan error, MaxPending)
	for range MaxPending {
		connect(t, func(conn net.Conn) error { evicted <- gate.Admit(conn); return nil })
	}
	if err := <-evicted; !errors.Is(err, net.ErrClosed) {
		t.Fatal(err)
	}
	if _, err := exchange(slow, prove(token, "dialer", hello, challenge), 1); err != nil || <-admitted != nil {
		t.Errorf("the slow client was not admitted: %v", err)
	}
}

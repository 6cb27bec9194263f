package handshake

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/seal"
)

const token = "a secret that is easy to spot"

func newGate() *Gate { return &Gate{Token: token, Job: NewJobID(), Timeout: time.Minute} }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect runs serve on one end of a new loopback connection, and returns the other end and serve's result.
func connect(t testing.TB, serve func(*transport.Socket) error) (*transport.Socket, <-chan error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer listener.Close()
	dialed, err := transport.Dial(t.Context(), "tcp", listener.Addr().String())
	must(t, err)
	conn, err := listener.Accept()
	must(t, err)
	accepted := transport.Guard(conn)
	t.Cleanup(func() { _, _ = dialed.Close(), accepted.Close() })
	_ = dialed.SetDeadline(time.Now().Add(20 * time.Second))
	outcome := make(chan error, 1)
	go func() { outcome <- serve(accepted) }()
	return dialed, outcome
}

type recorder struct {
	net.Conn
	written, read []byte
	flip          bool // the last bit of each write
}

func tap(socket *transport.Socket) *recorder {
	r := &recorder{Conn: socket.Conn}
	socket.Conn = r
	return r
}

func (r *recorder) Write(data []byte) (int, error) {
	r.written = append(r.written, data...)
	if r.flip {
		r.written[len(r.written)-1] ^= 1
	}
	return r.Conn.Write(r.written[len(r.written)-len(data):])
}

func (r *recorder) Read(data []byte) (int, error) {
	count, err := r.Conn.Read(data)
	r.read = append(r.read, data[:count]...)
	return count, err
}

// secured returns the ends of a connection that has had its handshake, and what the dialer's end saw.
func secured(t testing.TB, gate *Gate, expected JobID) (dialed, accepted *transport.Socket, seen *recorder) {
	dialed, admitted := connect(t, func(socket *transport.Socket) error {
		accepted = socket
		return gate.Admit(socket)
	})
	seen = tap(dialed)
	job, err := Dial(dialed, token, expected)
	if err = errors.Join(err, <-admitted); err != nil || job != gate.Job {
		t.Fatalf("job %x, want %x: %v", job, gate.Job, err)
	}
	return dialed, accepted, seen
}

func record(t testing.TB, gate *Gate, expected JobID) *recorder {
	_, _, seen := secured(t, gate, expected)
	return seen
}

func exchange(socket io.ReadWriter, message []byte, replyBytes int) ([]byte, error) {
	if _, err := socket.Write(message); err != nil {
		return nil, err
	}
	reply := make([]byte, replyBytes)
	_, err := io.ReadFull(socket, reply)
	return reply, err
}

func TestNothingReadableCrossesTheWireAndALinkCanTakeOver(t *testing.T) {
	gate := newGate()
	identity, err := newIdentity(token, gate.Job)
	must(t, err)
	public := identity.Certificates[0].PrivateKey.(ed25519.PrivateKey).Public().(ed25519.PublicKey)
	for _, expected := range []JobID{{}, gate.Job} {
		dialed, accepted, seen := secured(t, gate, expected)
		_, _ = io.WriteString(dialed, "a message")
		_, _ = io.WriteString(dialed.Conn, "a frame")
		message, frame := make([]byte, 100), make([]byte, 100)
		messageBytes, _ := accepted.Read(message)
		_ = accepted.SetDeadline(time.Now().Add(5 * time.Second))
		frameBytes, _ := accepted.Conn.Read(frame)
		if string(message[:messageBytes]) != "a message" || string(frame[:frameBytes]) != "a frame" {
			t.Errorf("got %q, and then %q", message[:messageBytes], frame[:frameBytes])
		}
		for _, secret := range [][]byte{[]byte(token[:8]), public, []byte("a message")} {
			if bytes.Contains(append(seen.written, seen.read...), secret) {
				t.Errorf("%q was sent", secret)
			}
		}
	}
}

func TestEachConnectionDirectionAndPurposeHasItsOwnSecretOnce(t *testing.T) {
	gate, distinct := newGate(), map[seal.Secret]bool{}
	for range 2 {
		dialed, accepted, _ := secured(t, gate, gate.Job)
		for _, purpose := range []string{"tcp", "rdma"} {
			near, err := dialed.Export(purpose)
			must(t, err)
			far, err := accepted.Export(purpose)
			if must(t, err); near.Send != far.Receive || near.Receive != far.Send {
				t.Error("the ends have different secrets")
			}
			distinct[near.Send], distinct[near.Receive] = true, true
			if _, err := dialed.Export(purpose); err == nil {
				t.Error("a secret was given out twice")
			}
		}
	}
	if len(distinct) != 8 {
		t.Errorf("only %d of 8 secrets differ", len(distinct))
	}
}

func TestAChangedByteIsToldFromAnEnd(t *testing.T) {
	dialed, accepted, seen := secured(t, newGate(), JobID{})
	seen.flip = true
	_, _ = io.WriteString(dialed, "a message")
	for _, socket := range []*transport.Socket{accepted, dialed} {
		if count, err := socket.Read(make([]byte, 100)); count > 0 || !errors.Is(err, seal.ErrAltered) {
			t.Errorf("got %d bytes and %v", count, err)
		}
	}
	dialed, accepted, _ = secured(t, newGate(), JobID{})
	_, _ = dialed.Conn.Write([]byte{23, 3, 3, 0, 100, 0})
	must(t, dialed.Close())
	if _, err := accepted.Read(make([]byte, 100)); err == nil || errors.Is(err, seal.ErrAltered) {
		t.Errorf("a connection that was cut gave %v", err)
	}
}

func TestARecordedSessionIsUselessToEitherSide(t *testing.T) {
	gate := newGate()
	session := record(t, gate, JobID{})
	socket, admitted := connect(t, gate.Admit)
	_, _ = socket.Write(session.written)
	if <-admitted == nil {
		t.Error("a replayed dialer was admitted")
	}
	socket, _ = connect(t, func(socket *transport.Socket) error { _, err := socket.Write(session.read); return err })
	if _, err := Dial(socket, token, JobID{}); err == nil {
		t.Error("a replayed listener was trusted")
	}
}

func TestAWrongTokenFailsBothEndsAndLearnsNothing(t *testing.T) {
	gate := newGate()
	socket, admitted := connect(t, gate.Admit)
	_, err := Dial(socket, "another", JobID{})
	if status.CodeOf(err) != status.Auth || !strings.Contains(err.Error(), "GRADWIRE_TOKEN") || status.CodeOf(<-admitted) != status.Auth {
		t.Errorf("got %v", err)
	}
	if _, err := socket.Read(make([]byte, 1)); err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the connection was not closed: %v", err)
	}

	socket, _ = connect(t, gate.Admit)
	_, err = greet(socket, magic, JobID{})
	must(t, err)
	curious, err := newIdentity("another", gate.Job)
	must(t, err)
	curious.VerifyConnection = func(tls.ConnectionState) error { t.Error("the listener showed its key"); return nil }
	if secure(socket, dialer, curious) == nil {
		t.Error("it was admitted")
	}
}

// Each peer here trusts anyone, so only our end can refuse.
func TestOnlyTheHolderOfThisJobsKeyIsTrusted(t *testing.T) {
	gate := newGate()
	identity := func(token string, job JobID) *tls.Config {
		made, err := newIdentity(token, job)
		must(t, err)
		made.VerifyConnection = nil
		return made
	}
	copied := identity("another", gate.Job)
	copied.Certificates[0].Certificate = identity(token, gate.Job).Certificates[0].Certificate
	for name, peer := range map[string]*tls.Config{
		"the job": identity(token, gate.Job), "another token": identity("another", gate.Job),
		"another job": identity(token, NewJobID()), "the certificate without its key": copied,
	} {
		socket, admitted := connect(t, gate.Admit)
		_, _ = greet(socket, magic, JobID{})
		_ = secure(socket, dialer, peer)
		socket, _ = connect(t, func(socket *transport.Socket) error {
			_, _ = exchange(socket, newHello(gate.Job), helloBytes)
			return secure(socket, listener, peer)
		})
		for _, err := range []error{gate.Dial(socket), <-admitted} {
			if (err == nil) != (name == "the job") {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}

func TestAnotherJobGetsNoProof(t *testing.T) {
	socket, _ := connect(t, newGate().Admit)
	seen := tap(socket)
	if _, err := Dial(socket, token, NewJobID()); !errors.Is(err, ErrOtherJob) || len(seen.written) != helloBytes {
		t.Errorf("sent %d bytes and got %v", len(seen.written), err)
	}
}

func TestAnotherProtocolIsNamedAtBothEnds(t *testing.T) {
	future := newHello(JobID{})
	future[len(magic)] = 99
	gate := newGate()
	socket, admitted := connect(t, gate.Admit)
	if hello, err := exchange(socket, future, helloBytes); !bytes.Equal(hello, newHello(gate.Job)) {
		t.Errorf("the listener did not tell its version: %v", err)
	}
	socket, _ = connect(t, func(socket *transport.Socket) error { _, err := socket.Write(future); return err })
	_, err := Dial(socket, token, JobID{})
	for _, err := range []error{err, <-admitted} {
		if status.CodeOf(err) != status.Config || !strings.Contains(err.Error(), "protocol 99") {
			t.Errorf("got %v", err)
		}
	}
}

func TestJunkGetsNoAnswer(t *testing.T) {
	socket, admitted := connect(t, newGate().Admit)
	_, _ = io.WriteString(socket, "GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
	if answer, _ := io.ReadAll(socket); len(answer) > 0 || <-admitted == nil {
		t.Errorf("it answered %q, or admitted it", answer)
	}
}

func TestDialingAnotherServiceSaysSo(t *testing.T) {
	for greeting, want := range map[string]error{
		"SSH-2.0-test\r\n": ErrNotGradwire,
		strings.Repeat("HTTP/1.1 400 Bad Request\r\n", 3): ErrNotGradwire,
		"":        io.EOF,
		magic[:4]: io.ErrUnexpectedEOF,
	} {
		socket, _ := connect(t, func(socket *transport.Socket) error {
			_, _ = io.ReadFull(socket, make([]byte, helloBytes))
			_, _ = io.WriteString(socket, greeting)
			return socket.Close()
		})
		if _, err := Dial(socket, token, JobID{}); !errors.Is(err, want) {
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
	gate.Nodes = 10
	outcomes := make([]<-chan error, MaxPending+gate.Nodes)
	for i := range outcomes {
		var socket *transport.Socket
		socket, outcomes[i] = connect(t, gate.Admit)
		_, err := greet(socket, magic, JobID{}) // an answer shows that it is pending
		must(t, err)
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
	gate := newGate()
	defer gate.Close()
	slow, admitted := connect(t, gate.Admit)
	_, err := greet(slow, magic, gate.Job)
	must(t, err)
	evicted := make(chan error, MaxPending)
	for range MaxPending {
		connect(t, func(socket *transport.Socket) error { evicted <- gate.Admit(socket); return nil })
	}
	if err := <-evicted; !errors.Is(err, net.ErrClosed) {
		t.Fatal(err)
	}
	if err := gate.secure(slow, dialer); err != nil || <-admitted != nil {
		t.Errorf("the slow client was not admitted: %v", err)
	}
}

func TestACrowdOfReadersDoesNotCutOffANodesHandshake(t *testing.T) {
	gate := newGate()
	gate.Nodes, gate.Readers = 1, func(*transport.Socket) {}
	defer gate.Close()
	slow, admitted := connect(t, gate.Admit)
	_, err := greet(slow, magic, gate.Job)
	must(t, err)
	for range MaxPending + 10 {
		reader, _ := connect(t, gate.Admit)
		_, err := greet(reader, readerMagic, gate.Job)
		must(t, err)
	}
	if err := gate.secure(slow, dialer); err != nil || <-admitted != nil {
		t.Errorf("the node was not admitted: %v", err)
	}
}

// BenchmarkHandshake times both ends together, with the making of their connection.
func BenchmarkHandshake(b *testing.B) {
	gate := newGate()
	b.ReportAllocs()
	for b.Loop() {
		socket, admitted := connect(b, func(socket *transport.Socket) error { return errors.Join(gate.Admit(socket), socket.Close()) })
		must(b, errors.Join(gate.Dial(socket), <-admitted, socket.Close()))
	}
}

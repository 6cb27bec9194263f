package gateway

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

const (
	jobToken = "the job's token"
	patience = 20 * time.Second
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Repeat asks for Count copies of the request's first byte.
type Repeat struct{ Count int }

type fixture struct {
	*Gateway
	address string
	members atomic.Int32 // connections that passed as a member's
}

func start(t *testing.T, token string, encryption config.Encryption) *fixture {
	f := &fixture{Gateway: New(config.Config{PeerTimeout: patience, Encryption: encryption}, slog.New(slog.DiscardHandler))}
	Handle(f.Gateway, func(session *Session, request *Repeat, data []byte) (Reply, error) {
		memory, err := session.Buffer(request.Count)
		if err != nil {
			return Reply{}, err
		}
		for i := range memory {
			memory[i] = data[0]
		}
		return Reply{Fields: request.Count, Data: [][]byte{memory[:request.Count/3], memory[request.Count/3:]}}, nil
	})
	listener, err := transport.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	gate := &handshake.Gate{Token: token, Job: handshake.JobID{1}, Timeout: patience, Readers: f.Serve}
	listener.Serve(func(err error) { t.Error(err) }, func(socket *transport.Socket) {
		if gate.Admit(socket) == nil {
			f.members.Add(1)
			_ = socket.Close()
		}
	})
	t.Cleanup(func() {
		listener.Close()
		gate.Close()
		f.Close()
	})
	f.address = listener.Address().String()
	return f
}

func (f *fixture) dial(t *testing.T, token string, host handshake.Host, encryption config.Encryption) (*Client, error) {
	dialer, err := NewDialer(config.Config{Token: token, Encryption: encryption})
	if err != nil {
		return nil, err
	}
	client, err := dialer.Dial(context.Background(), Target{Address: f.address, Host: host}, patience)
	if err == nil {
		t.Cleanup(client.Close)
	}
	return client, err
}

func (f *fixture) reader(t *testing.T) *Client {
	client, err := f.dial(t, readerToken(t, jobToken), handshake.JobHost, config.EncryptBetweenHosts)
	must(t, err)
	return client
}

func readerToken(t *testing.T, token string) string {
	derived, err := handshake.ReaderToken(token)
	must(t, err)
	return derived
}

func expectRepeat(t *testing.T, client *Client, count int) {
	t.Helper()
	var told int
	data, err := client.Call(Repeat{count}, []byte{7}, &told, nil)
	must(t, err)
	if told != count || !bytes.Equal(data, bytes.Repeat([]byte{7}, count)) {
		t.Fatalf("asked for %d sevens, and got %d bytes under the count %d", count, len(data), told)
	}
}

func TestAConnectionIsPlainOnlyIfBothEndsAllowIt(t *testing.T) {
	choices := []config.Encryption{config.EncryptBetweenHosts, config.EncryptEverything, config.EncryptNothing}
	for _, ofJob := range choices {
		f := start(t, jobToken, ofJob)
		for _, ofReader := range choices {
			client, err := f.dial(t, jobToken, handshake.JobHost, ofReader)
			must(t, err)
			if wanted := ofJob == config.EncryptEverything || ofReader == config.EncryptEverything; client.Encrypted() != wanted {
				t.Errorf("job %q, reader %q: encrypted is %v", ofJob, ofReader, client.Encrypted())
			}
			for _, count := range []int{0, 1, 5000, MaxReplyBytes} {
				expectRepeat(t, client, count)
			}
		}
	}
}

func TestAReadersTokenPassesOnlyAsAReader(t *testing.T) {
	token := readerToken(t, jobToken)
	if readerToken(t, token) != token || strings.Contains(token, jobToken) {
		t.Fatalf("%q is not a readers' token of its own", token)
	}
	job, relay := start(t, jobToken, ""), start(t, token, "")
	for _, each := range []struct {
		name  string
		at    *fixture
		token string
		host  handshake.Host
		want  status.Code
	}{
		{"a reader at the job", job, token, handshake.JobHost, status.OK},
		{"a reader at another reader", relay, token, handshake.ReaderHost, status.OK},
		{"a reader that poses as the job", relay, token, handshake.JobHost, status.Auth},
		{"another job's reader", job, readerToken(t, "other"), handshake.JobHost, status.Auth},
		{"a token that is cut short", job, token[:len(token)-4], handshake.JobHost, status.Auth},
	} {
		if _, err := each.at.dial(t, each.token, each.host, ""); status.CodeOf(err) != each.want {
			t.Errorf("%s: %v", each.name, err)
		}
	}
	// Without its prefix, the token gets past the dialer's own check, and the listener must refuse it.
	for _, posed := range []string{token, strings.TrimPrefix(token, "gradwire-reader-")} {
		socket, err := transport.Dial(context.Background(), "tcp", job.address)
		must(t, err)
		_, err = handshake.Dial(socket, posed, handshake.JobID{})
		_ = socket.Close()
		if status.CodeOf(err) != status.Auth || job.members.Load() > 0 {
			t.Errorf("a readers' token joined as a member: %v", err)
		}
	}
}

func TestAFailedRequestLeavesItsSessionUsable(t *testing.T) {
	type Push struct{}
	type Elsewhere struct{}
	f := start(t, jobToken, "")
	Handle(f.Gateway, func(*Session, *Elsewhere, []byte) (Reply, error) { return Reply{}, &NotHere{"moved"} })
	client := f.reader(t)
	if _, err := client.Call(Push{}, nil, nil, nil); status.CodeOf(err) != status.Auth {
		t.Errorf("a request that no handler takes gave %v", err)
	}
	if _, err := client.Call(Repeat{MaxReplyBytes + 1}, []byte{1}, nil, nil); err == nil {
		t.Error("a reply over the limit was made")
	}
	_, err := client.Call(&Elsewhere{}, nil, nil, nil)
	if elsewhere, ok := errors.AsType[*NotHere](err); !ok || elsewhere.Reason != "moved" {
		t.Errorf("NotHere came back as %v", err)
	}
	expectRepeat(t, client, 9)
}

type flag struct{ closed *atomic.Int32 }

func (f *flag) Close() { f.closed.Add(1) }

func TestAPanicEndsOnlyItsSessionAndClosesItsState(t *testing.T) {
	var closed atomic.Int32
	f := start(t, jobToken, "")
	type Crash struct{}
	Handle(f.Gateway, func(session *Session, _ *Crash, _ []byte) (Reply, error) {
		StateOf[flag](session).closed = &closed
		panic("a bug")
	})
	if _, err := f.reader(t).Call(Crash{}, nil, nil, nil); err == nil {
		t.Fatal("the request succeeded")
	}
	expectRepeat(t, f.reader(t), 9)
	if f.Close(); closed.Load() != 1 || f.Sessions() != 0 {
		t.Errorf("%d states were closed, and %d sessions remain", closed.Load(), f.Sessions())
	}
}

func TestReadersThatStopReadingDoNotKeepOthersFromMemory(t *testing.T) {
	f := start(t, jobToken, "")
	for range BudgetBytes / MaxReplyBytes {
		frozen := f.reader(t)
		for range 8 { // more than the kernel's buffers take
			must(t, frozen.Send(Repeat{MaxReplyBytes}, []byte{1}))
		}
	}
	for began, steady := time.Now(), 0; steady < 10; time.Sleep(10 * time.Millisecond) {
		if steady++; f.used() != BudgetBytes {
			steady = 0
		}
		if time.Since(began) > patience {
			t.Fatalf("frozen readers hold %d bytes of %d", f.used(), BudgetBytes)
		}
	}
	live := f.reader(t)
	for began := time.Now(); ; {
		_, err := live.Call(Repeat{MaxReplyBytes}, []byte{7}, nil, nil)
		if _, busy := errors.AsType[*NotHere](err); !busy || time.Since(began) > patience {
			must(t, err)
			return
		}
	}
}

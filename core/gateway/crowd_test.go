package gateway

import (
	"errors"
	"io"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/transport/handshake"
)

func (f *fixture) used() int {
	f.memory.mutex.Lock()
	defer f.memory.mutex.Unlock()
	return f.memory.used
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for began := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(began) > patience {
			t.Fatalf("it never happened that %s", what)
		}
	}
}

// Narrow makes the host's socket hold little, as on a slow link.
type Narrow struct{}

func (f *fixture) narrowReader(t *testing.T) *Client {
	Handle(f.Gateway, func(session *Session, _ *Narrow, _ []byte) (Reply, error) {
		return Reply{}, session.Socket().Conn.(*net.TCPConn).SetWriteBuffer(64 << 10)
	})
	client := f.reader(t)
	must(t, client.Socket().Conn.(*net.TCPConn).SetReadBuffer(128<<10))
	_, err := client.Call(Narrow{}, nil, nil, nil)
	must(t, err)
	return client
}

func TestASlowReaderKeepsItsReplyWhileOthersWait(t *testing.T) {
	t.Parallel()
	type Hoard struct{}
	f := start(t, jobToken, "")
	Handle(f.Gateway, func(session *Session, _ *Hoard, _ []byte) (Reply, error) {
		return Reply{}, session.reserve(BudgetBytes)
	})
	slow, waiter := f.narrowReader(t), f.reader(t)
	must(t, slow.Send(Repeat{MaxReplyBytes}, []byte{1}))
	eventually(t, "the reply begins", func() bool { return f.used() > 0 })
	var waiting sync.WaitGroup
	defer waiting.Wait()
	waiting.Go(func() { _, _ = waiter.Call(Hoard{}, nil, nil, nil) })
	const steps = 128
	for range steps {
		began := time.Now()
		_, err := io.CopyN(io.Discard, slow.stream.input, MaxReplyBytes/steps)
		must(t, err)
		if time.Sleep(3 * stalledAfter / steps); time.Since(began) > stalledAfter/4 {
			slow.Close()
			t.Skip("the machine stalled the reader")
		}
	}
}

func TestLargeFieldsCountAgainstTheBudget(t *testing.T) {
	type Plan struct{}
	f := start(t, jobToken, "")
	Handle(f.Gateway, func(*Session, *Plan, []byte) (Reply, error) { return Reply{Fields: strings.Repeat("a", 2<<20)}, nil })
	frozen := f.narrowReader(t)
	must(t, frozen.Send(Plan{}, nil))
	eventually(t, "they are counted", func() bool { return f.used() > 2<<20 })
	frozen.Close()
	eventually(t, "they are given back", func() bool { return f.used() == 0 })
}

func TestIdleReadersMakeWayInAProcessThatIsShortOfDescriptors(t *testing.T) {
	var usual unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_NOFILE, &usual))
	must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 300, Max: usual.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_NOFILE, &usual)) }()
	third, err := unix.FcntlInt(2, unix.F_DUPFD_CLOEXEC, 100)
	must(t, err)
	defer func() { must(t, unix.Close(third)) }()

	f, idle := start(t, jobToken, ""), []*Client{}
	for range assuredSessions {
		idle = append(idle, f.reader(t))
	}
	sessionsIdleFor := func(age time.Duration) {
		eventually(t, "all wait for a request", func() bool {
			f.mutex.Lock()
			defer f.mutex.Unlock()
			for session := range f.sessions {
				if session.idleSince.Load() == 0 {
					return false
				}
				session.idleSince.Store(int64(time.Since(started) - age))
			}
			return true
		})
	}
	sessionsIdleFor(-patience)
	_, err = f.dial(t, jobToken, handshake.JobHost, "")
	if _, later := errors.AsType[*NotHere](err); !later {
		t.Fatalf("a reader past the limit got %v", err)
	}
	sessionsIdleFor(2 * idleAfter)
	expectRepeat(t, f.reader(t), 9)
	ended := 0
	for _, client := range idle {
		if _, err := client.Call(Repeat{1}, []byte{1}, nil, nil); err != nil {
			ended++
		}
	}
	if ended != 1 || f.Sessions() != assuredSessions {
		t.Errorf("%d connections ended, and %d remain", ended, f.Sessions())
	}
}

package transport

import (
	"context"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestAListenerWithoutDescriptorsSaysWhatToRaise(t *testing.T) {
	listener, err := Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	caller, err := Dial(context.Background(), "tcp", listener.Address().String())
	if err != nil {
		t.Fatal(err)
	}
	defer caller.Close()

	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) != nil || unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}) != nil {
		t.Fatal("cannot lower the limit")
	}
	usual := mostAcceptFailures
	mostAcceptFailures = 2
	defer func() {
		mostAcceptFailures = usual
		_ = unix.Setrlimit(unix.RLIMIT_NOFILE, &limit)
	}()

	failures := make(chan error, 1)
	listener.Serve(func(err error) { failures <- err }, func(socket *Socket) { _ = socket.Close() })
	select {
	case err := <-failures:
		if status.CodeOf(err) != status.Resource || !strings.Contains(err.Error(), "limit of 3; raise it with ulimit -n") {
			t.Errorf("accepting: %v", err)
		}
	case <-time.After(time.Minute):
		t.Error("the listener never failed")
	}
	if _, err := Dial(context.Background(), "tcp", listener.Address().String()); err == nil || !strings.Contains(ExplainLimit(err).Error(), "ulimit -n") {
		t.Errorf("dialing: %v", ExplainLimit(err))
	}
}

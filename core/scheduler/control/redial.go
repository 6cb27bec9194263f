package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

const (
	// leastProbeTimeout is for the last try at a data port, when little of redialWait is left.
	leastProbeTimeout = 100 * time.Millisecond
	punctuality       = 50 * time.Millisecond
	// A redial gives up on a lost packet early, since a fresh attempt is quicker than TCP's retry.
	redialConnectTimeout, redialHandshakeTimeout = 500 * time.Millisecond, 3 * time.Second
	// redialWait is how long the scheduler waits for a node that hung up and shows no sign of life.
	redialWait = time.Second
)

// route is what a node needs to dial its session. A zero job takes any, and a zero session asks for a new one.
type route struct {
	address, token string
	job            handshake.JobID
	session        uint64
}

// open authenticates socket and trades greetings. It closes socket on failure.
func (r route) open(ctx context.Context, socket *transport.Socket, hello frame, timeout time.Duration) (job handshake.JobID, answer frame, err error) {
	stop := context.AfterFunc(ctx, func() { _ = socket.Close() })
	_ = socket.SetDeadline(time.Now().Add(timeout))
	job, err = handshake.Dial(socket, r.token, r.job)
	if err == nil {
		err = hello.writeTo(socket)
	}
	if err == nil {
		answer, err = readGreeting(socket)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = socket.Close()
		return job, answer, err
	}
	_ = socket.SetDeadline(time.Time{})
	return job, answer, nil
}

func connect(ctx context.Context, address string, timeout time.Duration) (*transport.Socket, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	return transport.Dial(ctx, "tcp", address)
}

// retry repeats attempt, ever more slowly, until it is done or ctx ends.
func retry(ctx context.Context, attempt func() (done bool, err error)) error {
	for pause := time.Millisecond; ; pause = transport.NextDelay(pause) {
		if done, err := attempt(); done {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pause):
		}
	}
}

// redial is a node's reconnector. Only an answer ends it with an error: the channel itself times a silence.
func (r route) redial(ctx context.Context, c *Channel, _ bool) error {
	return retry(ctx, func() (bool, error) {
		socket, err := connect(ctx, r.address, redialConnectTimeout)
		if err != nil {
			return errors.Is(err, syscall.ECONNREFUSED), errHungUp
		}
		_, answer, err := r.open(ctx, socket, c.greeting(r.session), redialHandshakeTimeout+c.slack)
		_, refused := errors.AsType[*status.Error](err)
		switch {
		case err == nil:
			c.attach(socket, answer.received)
			return true, nil
		case refused || errors.Is(err, handshake.ErrOtherJob) || errors.Is(err, handshake.ErrNotGradwire):
			return true, fmt.Errorf("its process ended, and another now listens at %s", r.address)
		}
		return errors.Is(err, ErrDropped) || errors.Is(err, errHungUp) || errors.Is(err, errProtocol), err
	})
}

// awaitRedial is how the scheduler tells a dead node from a dropped connection. A dead node's data port refuses
// connections. One that accepts them belongs to a live process, which then has as long as any silent peer.
// dataPort is empty if there is none to ask.
func awaitRedial(ctx context.Context, dataPort string, wait time.Duration) error {
	deadline := time.Now().Add(wait)
	// It asks again and again, since a dying process closes its sockets one at a time.
	return retry(ctx, func() (bool, error) {
		if dataPort != "" {
			timeout, began := max(time.Until(deadline), leastProbeTimeout), time.Now()
			socket, err := connect(ctx, dataPort, timeout)
			if errors.Is(err, syscall.ECONNREFUSED) {
				return true, errHungUp
			}
			if err == nil {
				_ = socket.Close()
			}
			// A try that ends late shows that this process is short of time, and may have missed the answer.
			if err == nil || time.Since(began) > timeout+punctuality {
				deadline = time.Now().Add(wait)
			}
		}
		return time.Now().After(deadline), fmt.Errorf("its connection closed, and it did not dial again within %v", wait.Round(time.Second))
	})
}

// dataPortAt is a node's data port, if that is at the address that the node called from. At any other
// address, a refusal could come from another host, or from a network that the scheduler is not on.
func dataPortAt(caller, advertised string) string {
	name, port, err := net.SplitHostPort(advertised)
	if err != nil || caller == "" || name != "" && name != caller {
		return ""
	}
	return net.JoinHostPort(caller, port)
}

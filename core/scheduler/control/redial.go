package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

const (
	// A redial gives up on a lost packet early, since a fresh attempt is quicker than TCP's retry.
	redialConnectTimeout, redialHandshakeTimeout = 500 * time.Millisecond, 3 * time.Second
	// redialWait is how long the scheduler waits for a visitor that hung up.
	redialWait = time.Second
)

// route is what a node needs to dial its session. The embedding node's has no address. A zero job takes any,
// and a zero session asks for a new one.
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

// resume tries once to move a session to a new connection. It reports whether that has worked or never will.
// Otherwise it returns an error if the voter is absent.
func (r route) resume(ctx context.Context, c *Channel) (done bool, err error) {
	socket, err := connect(ctx, r.address, redialConnectTimeout)
	var answer frame
	if err == nil {
		_, answer, err = r.open(ctx, socket, c.greeting(r.session), redialHandshakeTimeout+c.slack)
	}
	switch {
	case err == nil && answer.kind == greeting:
		c.attach(socket, answer.received)
		return true, nil
	case err == nil:
		_ = socket.Close()
		return false, c.voters.redirected(r.address, answer)
	case foreign(err):
		return false, fmt.Errorf("its process ended, and another now listens at %s", r.address)
	case absent(err):
		return false, errHungUp
	case errors.Is(err, ErrDropped) || errors.Is(err, errHungUp) || errors.Is(err, errProtocol):
		return true, err
	}
	return false, nil
}

// redirected learns from a voter's answer, and fails if that voter has only taken over a dead one's address.
func (d *directory) redirected(address string, answer frame) error {
	from, _ := readCard(answer)
	d.learn(from.Membership)
	if member, is := d.latest().Find(from.ID); !is || d.resolve(member.Address) != address {
		return errHungUp
	}
	return nil
}

// redial is a node's reconnector. Only answers end it with an error: the channel itself times a silence.
func (r route) redial(ctx context.Context, c *Channel, hungUp bool) error {
	if r.address == "" && hungUp && !c.voters.replicated() {
		return errHungUp
	}
	var failure error
	_ = retry(ctx, func() (done bool, _ error) {
		switch {
		case c.voters.replicated():
			failure = r.findLeader(ctx, c)
			return true, nil
		case r.address != "":
			done, failure = r.resume(ctx, c)
		}
		return done || failure != nil && !c.voters.replicated(), nil
	})
	return failure
}

// findLeader gives up once a majority has been absent for an election's time. By then the others would have told of
// any newer members.
func (r route) findLeader(ctx context.Context, c *Channel) error {
	hopeful := 0 // counts checks, so that a suspended process does not give up on waking
	patience := int(electionTimeout(c.peerTimeout, c.slack) / canvassInterval)
	return canvass{
		addresses: c.voters.addresses,
		try: func(ctx context.Context, address string) (bool, error) {
			return route{address, r.token, r.job, r.session}.resume(ctx, c)
		},
		hopeless: func(absent map[string]bool) error {
			members := c.voters.latest().Members
			var voters, ended, all int
			for _, member := range members {
				gone := absent[c.voters.resolve(member.Address)]
				voters += count(member.Votes)
				ended += count(member.Votes && gone)
				all += count(gone)
			}
			if hopeful++; 2*(voters-ended) > voters {
				hopeful = 0
			}
			if hopeful > patience || all == len(members) {
				return fmt.Errorf("%w, since the processes of %d of the %d have ended; start the job again from a checkpoint",
					ErrNoMajority, ended, voters)
			}
			return nil
		},
	}.run(ctx)
}

func count(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

// watchPort is how the scheduler tells a dead node from a dropped connection: a dead node's port refuses connections.
// Any other node has as long as any silent peer. It asks again and again, since a dying process closes its sockets
// one at a time.
func watchPort(ctx context.Context, port string) error {
	return retry(ctx, func() (bool, error) {
		socket, err := connect(ctx, port, redialConnectTimeout)
		if err == nil {
			_ = socket.Close()
		}
		return errors.Is(err, syscall.ECONNREFUSED), errHungUp
	})
}

// dataPortAt is a node's data port, if a refusal there can be believed: if it is at the address that the node called
// from, or on a network of this host's. Otherwise the refusal could come from another host.
func dataPortAt(caller, advertised string) string {
	name, port, err := net.SplitHostPort(advertised)
	switch {
	case err != nil || caller == "":
		return ""
	case name == "" || name == caller:
		return net.JoinHostPort(caller, port)
	case !isLoopback(name) && onOwnNetwork(name):
		return advertised
	}
	return ""
}

func onOwnNetwork(name string) bool {
	own, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(own, func(address net.Addr) bool {
		network, is := address.(*net.IPNet)
		return is && network.Contains(net.ParseIP(name))
	})
}

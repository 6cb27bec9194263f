package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

const (
	handshakeTimeout = 10 * time.Second
	// connectTimeout keeps one unreachable address of a rendezvous file from hiding the next.
	connectTimeout = 3 * time.Second
)

// Dial tries once to reach the scheduler. An error with a status is final. Any other may pass.
func Dial(ctx context.Context, settings config.Config) (*Connection, error) {
	if settings.Rendezvous.File != "" {
		return dialFile(ctx, settings)
	}
	addresses := settings.Rendezvous.Addresses()
	if len(addresses) == 1 {
		return dialAddress(ctx, settings, addresses[0])
	}
	// They are tried at once, so that a host that is gone or frozen hides no other.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var found winner
	var dials sync.WaitGroup
	failures := make([]error, len(addresses))
	for i, address := range addresses {
		dials.Go(func() {
			var connection *Connection
			if connection, failures[i] = dialAddress(ctx, settings, address); failures[i] == nil {
				found.offer(connection)
				cancel()
			}
		})
	}
	if dials.Wait(); found.connection != nil {
		return found.connection, nil
	}
	return nil, failures[0]
}

// winner keeps the first of several connections, and closes the rest.
type winner struct {
	once       sync.Once
	connection *Connection
}

func (w *winner) offer(connection *Connection) {
	if w.once.Do(func() { w.connection = connection }); w.connection != connection {
		connection.Close()
	}
}

func dialAddress(ctx context.Context, settings config.Config, address string) (*Connection, error) {
	name, port, _ := net.SplitHostPort(address)
	target, unresolved := name, unresolvedOwnName(name)
	if unresolved {
		target = loopback
	}
	connection, err := dial(ctx, settings, net.JoinHostPort(target, port), handshake.JobID{})
	if errors.Is(err, handshake.ErrNotGradwire) {
		return nil, status.Errorf(status.Config, "cannot join at %v: %v; choose a free port with GRADWIRE_RENDEZVOUS", settings.Rendezvous, err)
	}
	if err == nil && !connection.followed && (unresolved || aliasOfLoopback(name)) {
		connection.LocalHost = ""
	}
	return connection, err
}

func dialFile(ctx context.Context, settings config.Config) (*Connection, error) {
	rendezvous := settings.Rendezvous
	refreshFolder(rendezvous.File)
	content, err := readNotice(rendezvous.File)
	if errors.Is(err, errForeignFile) {
		return nil, status.Errorf(status.Config, "cannot join at %v: %v; set GRADWIRE_RENDEZVOUS to a new file", rendezvous, err)
	}
	if err != nil {
		return nil, err
	}
	if len(content.Voters) > 0 && (content.HostID == host.ID() || !slices.ContainsFunc(content.Hosts, isLoopback)) {
		return (&Invitation{job: content.Job, addresses: content.voters()}).follow(ctx, settings)
	}
	if content.HostID != host.ID() && slices.ContainsFunc(content.Hosts, isLoopback) {
		if err := knockAt(rendezvous.File, content); err != nil {
			return nil, fmt.Errorf("it listens on another host's loopback, and cannot be asked to listen on more: %w; "+
				"set GRADWIRE_INTERFACE on that host", err)
		}
		return nil, errors.New("the rendezvous file is stale, or its scheduler listens on another host's loopback")
	}
	return dialNotice(ctx, settings, content)
}

func isLoopback(name string) bool {
	address, _ := netip.ParseAddr(name)
	return address.IsLoopback()
}

func isFinal(err error) bool {
	_, final := errors.AsType[*status.Error](err)
	return final
}

func dialNotice(ctx context.Context, settings config.Config, content notice) (*Connection, error) {
	sameHost := content.HostID == host.ID()
	err := errors.New("its notice lists no address")
	for _, name := range content.Hosts {
		var connection *Connection
		connection, err = dial(ctx, settings, net.JoinHostPort(name, content.Port), content.Job)
		if err == nil && !connection.followed && sameHost && len(content.Hosts) > 1 {
			// Every address of its own host answers this node, so it cannot tell which one the others reach.
			connection.LocalHost = ""
		}
		if err == nil || isFinal(err) {
			return connection, err
		}
	}
	return nil, err
}

// dial opens a session, at the leader if the voter at address is not that.
func dial(ctx context.Context, settings config.Config, address string, expected handshake.JobID) (*Connection, error) {
	connection, elsewhere, err := dialVoter(ctx, settings, address, expected)
	if elsewhere != nil {
		return elsewhere.follow(ctx, settings)
	}
	return connection, err
}

// dialVoter gives one of a session, a redirect and an error.
func dialVoter(ctx context.Context, settings config.Config, address string, expected handshake.JobID) (*Connection, *Invitation, error) {
	socket, err := connect(ctx, address, connectTimeout)
	if err != nil {
		return nil, nil, err
	}
	// A redial goes to the very address that answered, whatever the name has come to mean.
	way := route{address: socket.RemoteAddr().String(), token: settings.Token, job: expected}
	job, answer, err := way.open(ctx, socket, frame{kind: greeting}, handshakeTimeout)
	var from card
	if err == nil {
		from, err = readCard(answer)
	}
	if err != nil {
		_ = socket.Close()
		return nil, nil, fmt.Errorf("cannot join the job at %s: %w", address, err)
	}
	voters := newDirectory(from, socket.RemoteAddr())
	if answer.kind != greeting {
		_ = socket.Close()
		return nil, &Invitation{job: job, addresses: voters.addresses(), from: from}, nil
	}
	voters.known, voters.knownAt = from.Address, way.address
	way.job = job
	way.session = answer.number
	connection := newConnection(settings, way, voters)
	connection.greeter = from
	connection.LocalHost = hostOf(socket.LocalAddr())
	connection.attach(socket, 0)
	return connection, nil, nil
}

// Invitation leads to the voters of a running job.
type Invitation struct {
	job       handshake.JobID
	addresses []string
	from      card // of the voter that redirected, if one did
}

var errVotersGone = errors.New("none of its voters is running")

func allAbsent(absent map[string]bool) error {
	if slices.Contains(slices.Collect(maps.Values(absent)), false) {
		return nil
	}
	return errVotersGone
}

// follow opens a session at the leader, and waits out an election if it must.
func (i *Invitation) follow(ctx context.Context, settings config.Config) (*Connection, error) {
	limited, cancel := context.WithTimeout(ctx, connectTimeout+3*electionTimeout(settings.PeerTimeout, Slack(settings)))
	defer cancel()
	var mutex sync.Mutex
	var found winner
	addresses := slices.Clone(i.addresses)
	err := canvass{
		addresses: func() []string {
			mutex.Lock()
			defer mutex.Unlock()
			return addresses
		},
		try: func(ctx context.Context, address string) (bool, error) {
			connection, elsewhere, err := dialVoter(ctx, settings, address, i.job)
			switch {
			case connection != nil:
				found.offer(connection)
			case elsewhere != nil:
				mutex.Lock()
				defer mutex.Unlock()
				addresses = slices.Compact(slices.Sorted(slices.Values(slices.Concat(addresses, elsewhere.addresses))))
			case isFinal(err) || absent(err):
				return isFinal(err), err
			}
			return connection != nil, nil
		},
		hopeless: allAbsent,
	}.run(limited)
	if found.connection == nil {
		return nil, cmp.Or(err, fmt.Errorf("%w: %w", ErrNoMajority, limited.Err()))
	}
	found.connection.followed = true
	// Every address of its own host answers this node, so it cannot tell which one the others reach.
	if c := found.connection; strings.HasPrefix(c.voters.known, ":") && (c.LocalHost == c.SchedulerHost || isLoopback(c.LocalHost)) {
		c.LocalHost = ""
	}
	return found.connection, nil
}

// JoinTimeout is the error of a job that did not form in time.
func JoinTimeout(settings config.Config, missing string) error {
	return status.Errorf(status.Timeout, "the job at %v did not form within %v: still waiting for %s; "+
		"start every process with the same rendezvous, which each host must be able to reach "+
		"(a loopback address or a node-local file works on one host only), or raise GRADWIRE_TIMEOUT",
		settings.Rendezvous, settings.Timeout, missing)
}

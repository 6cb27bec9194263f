package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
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

// Connection is a node's channel to its scheduler.
type Connection struct {
	*Channel
	Job handshake.JobID
	// LocalHost is the address at which peers can reach this node: the local end of the connection.
	// It is empty if the node must listen on all addresses.
	LocalHost string
	// SchedulerHost is the address at which this node reached the scheduler.
	SchedulerHost string
	// arrivedAt is the scheduler's end of the connection, as the scheduler sees it.
	arrivedAt string
}

// Dial tries once to reach the scheduler. An error with a status is final. Any other may pass.
func Dial(ctx context.Context, settings config.Config) (*Connection, error) {
	if settings.Rendezvous.File != "" {
		return dialFile(ctx, settings)
	}
	name, port, _ := net.SplitHostPort(settings.Rendezvous.Address)
	target, unresolved := name, unresolvedOwnName(name)
	if unresolved {
		target = loopback
	}
	connection, err := dial(ctx, settings, net.JoinHostPort(target, port), handshake.JobID{})
	if errors.Is(err, handshake.ErrNotGradwire) {
		return nil, status.Errorf(status.Config, "cannot join at %v: %v; choose a free port with GRADWIRE_RENDEZVOUS", settings.Rendezvous, err)
	}
	if err == nil && (unresolved || aliasOfLoopback(name)) {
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
		if err == nil && sameHost && len(content.Hosts) > 1 {
			// Every address of its own host answers this node, so it cannot tell which one the others reach.
			connection.LocalHost = ""
		}
		if err == nil || isFinal(err) {
			return connection, err
		}
	}
	return nil, err
}

func dial(ctx context.Context, settings config.Config, address string, expected handshake.JobID) (*Connection, error) {
	socket, err := connect(ctx, address, connectTimeout)
	if err != nil {
		return nil, err
	}
	// A redial goes to the very address that answered, whatever the name has come to mean.
	way := route{address: socket.RemoteAddr().String(), token: settings.Token, job: expected}
	job, answer, err := way.open(ctx, socket, frame{kind: greeting}, handshakeTimeout)
	if err != nil {
		return nil, fmt.Errorf("cannot join the job at %s: %w", address, err)
	}
	way.job = job
	way.session = answer.number
	channel := newChannel(settings, way.redial)
	channel.attach(socket, 0)
	return &Connection{
		Channel: channel, Job: job, arrivedAt: string(answer.body),
		LocalHost: hostOf(socket.LocalAddr()), SchedulerHost: hostOf(socket.RemoteAddr()),
	}, nil
}

// JoinTimeout is the error of a job that did not form in time.
func JoinTimeout(settings config.Config, missing string) error {
	return status.Errorf(status.Timeout, "the job at %v did not form within %v: still waiting for %s; "+
		"start every process with the same rendezvous, which each host must be able to reach "+
		"(a loopback address or a node-local file works on one host only), or raise GRADWIRE_TIMEOUT",
		settings.Rendezvous, settings.Timeout, missing)
}

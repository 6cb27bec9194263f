package control

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/quorum"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// A card is what a voter tells of itself and its job when a connection opens.
type card struct {
	ID      quorum.ID `json:"id"`
	Address string    `json:"address"`
	// ArrivedAt is the voter's end of the connection, as the voter sees it.
	ArrivedAt string `json:"arrived_at"`
	// Home is an address of the first scheduler's host, which an address without a host stands for.
	// It is empty if that is the voter's own host.
	Home       string            `json:"home,omitempty"`
	Membership quorum.Membership `json:"membership,omitzero"`
	Size       scheduler.Size    `json:"size,omitzero"`
	// Dedicated is true if the voter's process is a scheduler and no node.
	Dedicated bool `json:"dedicated,omitempty"`
	// Job is set in an invitation.
	Job handshake.JobID `json:"job,omitzero"`
}

func (c card) in(kind frameKind) frame {
	encoded, _ := json.Marshal(c) // plain data
	return frame{kind: kind, body: encoded}
}

func readCard(from frame) (c card, err error) {
	if json.Unmarshal(from.body, &c) != nil {
		return c, violation("a malformed greeting")
	}
	return c, nil
}

// directory is what a process knows of where the voters are. It is safe for concurrent use.
type directory struct {
	// These do not change. home stands for an empty host. The voter whose address is known was reached at knownAt,
	// which differs if that is forwarded.
	home, known, knownAt string

	mutex      sync.Mutex
	membership quorum.Membership
}

// newDirectory begins with the card of the voter at the other end of a connection.
func newDirectory(from card, remote net.Addr) *directory {
	d := &directory{home: from.Home, membership: from.Membership}
	if d.home == "" {
		d.home = hostOf(remote)
	}
	return d
}

func (d *directory) learn(membership quorum.Membership) {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	if membership.Version > d.membership.Version {
		d.membership = membership
	}
}

func (d *directory) latest() quorum.Membership {
	d.mutex.Lock()
	defer d.mutex.Unlock()
	return d.membership
}

func (d *directory) replicated() bool { return d != nil && d.latest().Version > 0 }

func (d *directory) resolve(address string) string {
	if address == d.known && d.knownAt != "" {
		return d.knownAt
	}
	if port, homed := strings.CutPrefix(address, ":"); homed {
		return net.JoinHostPort(d.home, port)
	}
	return address
}

func (d *directory) addresses() (addresses []string) {
	for _, member := range d.latest().Members {
		addresses = append(addresses, d.resolve(member.Address))
	}
	return addresses
}

// absent reports whether a dial's error shows that the process is no longer at the address.
func absent(err error) bool { return errors.Is(err, syscall.ECONNREFUSED) || foreign(err) }

func foreign(err error) bool {
	return isFinal(err) || errors.Is(err, handshake.ErrOtherJob) || errors.Is(err, handshake.ErrNotGradwire)
}

// canvassInterval is how often a canvass looks for new voters, and for a reason to give up.
const canvassInterval = 10 * time.Millisecond

// A canvass looks for the leader. It tries all the voters at once, since a frozen one takes seconds to time out.
type canvass struct {
	// addresses may grow with the voters' answers.
	addresses func() []string
	// try reports whether the canvass is done. If it is not, an error means that the voter is absent.
	try func(ctx context.Context, address string) (done bool, err error)
	// hopeless is given whether each address was absent at its last try.
	hopeless func(absent map[string]bool) error
}

// run returns nil if ctx ends. No try outlasts it.
func (c canvass) run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	var tries sync.WaitGroup
	defer tries.Wait()
	defer cancel()
	var mutex sync.Mutex
	absent, outcomes := map[string]bool{}, make(chan error, 1)
	finish := func(err error) {
		select {
		case outcomes <- err:
		default:
		}
	}
	pester := func(address string) {
		defer tries.Done()
		_ = retry(ctx, func() (bool, error) {
			done, err := c.try(ctx, address)
			if done {
				finish(err)
			}
			mutex.Lock()
			defer mutex.Unlock()
			absent[address] = !done && err != nil
			return done, nil
		})
	}
	for {
		mutex.Lock()
		for _, address := range c.addresses() {
			if _, begun := absent[address]; !begun {
				absent[address] = false
				tries.Add(1)
				status.Go(finish, func() { pester(address) })
			}
		}
		if err := c.hopeless(absent); err != nil {
			finish(err)
		}
		mutex.Unlock()
		select {
		case err := <-outcomes:
			return err
		case <-ctx.Done():
			return nil
		case <-time.After(canvassInterval):
		}
	}
}

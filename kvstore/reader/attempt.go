package reader

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// Attempt is one try of a call, with one set of routes. It is safe for concurrent use.
type Attempt struct {
	Context context.Context
	Routes  *Routes

	reader     *Reader
	patience   time.Duration
	progressed atomic.Bool

	mutex    sync.Mutex
	borrowed []borrowed
}

type borrowed struct {
	address string
	client  *gateway.Client
	keep    func() bool
}

// Progressed restarts the reader's timeout, should this attempt fail.
func (a *Attempt) Progressed() { a.progressed.Store(true) }

// Client gives a connection to a server that nothing else uses until the attempt ends. If the attempt succeeds, it must
// have received every reply, and later calls use the connection. Otherwise, or if the context ends, that is closed.
func (a *Attempt) Client(address string) (*gateway.Client, error) {
	client := a.reader.idle.take(address)
	if client == nil {
		var err error
		client, err = a.reader.dialer.Dial(a.Context, gateway.Target{Address: address, Host: handshake.JobHost, Job: a.Routes.Job}, a.patience)
		if errors.Is(err, handshake.ErrOtherJob) || errors.Is(err, handshake.ErrNotGradwire) {
			return nil, fmt.Errorf("the server at %s is gone", address)
		}
		if err != nil {
			return nil, fmt.Errorf("cannot reach the server at %s: %w", address, err)
		}
		a.reader.links.note(toServer, address, client)
	}
	client.SetPatience(a.patience)
	a.mutex.Lock()
	defer a.mutex.Unlock()
	a.borrowed = append(a.borrowed, borrowed{address, client, context.AfterFunc(a.Context, client.Close)})
	return client, nil
}

func (a *Attempt) run(try func(*Attempt) error) (err error) {
	succeeded := false
	defer func() {
		for _, each := range a.borrowed {
			if each.keep() && succeeded {
				a.reader.idle.put(each.address, each.client)
			} else {
				each.client.Close()
			}
		}
	}()
	err = try(a)
	succeeded = err == nil
	return err
}

// mostIdle bounds the connections to one server that a reader keeps between calls.
const mostIdle = 8

// idleClients are the connections that no call uses. It is safe for concurrent use.
type idleClients struct {
	mutex     sync.Mutex
	byAddress map[string][]*gateway.Client
	closed    bool
}

func (c *idleClients) take(address string) *gateway.Client {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	clients := c.byAddress[address]
	if len(clients) == 0 {
		return nil
	}
	c.byAddress[address] = clients[:len(clients)-1]
	return clients[len(clients)-1]
}

func (c *idleClients) put(address string, client *gateway.Client) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.closed || len(c.byAddress[address]) == mostIdle {
		client.Close()
		return
	}
	if c.byAddress == nil {
		c.byAddress = map[string][]*gateway.Client{}
	}
	c.byAddress[address] = append(c.byAddress[address], client)
}

// keepOnly closes the connections to servers that are no partition's primary.
func (c *idleClients) keepOnly(routes *Routes) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for address, clients := range c.byAddress {
		if !routes.has(address) {
			for _, client := range clients {
				client.Close()
			}
			delete(c.byAddress, address)
		}
	}
}

func (c *idleClients) close() {
	c.mutex.Lock()
	c.closed = true
	c.mutex.Unlock()
	c.keepOnly(new(Routes))
}

package reader

import (
	"slices"
	"sync"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
)

// batchBytes bounds a reply of rows or chunks, unless one row is larger. A reply of that size stays in the cache.
const batchBytes = 1 << 20

// keyCall is one attempt at a call on keys. One goroutine makes it, with a connection to each host that it needs.
type keyCall struct {
	*Attempt
	hosts   []*keyHost
	replies int
}

// keyHost is a server, with the work that a call has yet to ask of it.
type keyHost struct {
	address string
	client  *gateway.Client
	rows    []rowWork
	chunks  []chunkWork
	// askedRows is set once it has had a ReadRows.
	askedRows bool
}

func (c *keyCall) directory() reads.Route { return c.Routes.Partitions[protocol.DirectoryPartition] }

func (c *keyCall) hostOf(partition int) (*keyHost, error) {
	address := c.Routes.Partitions[partition].Address
	if at := slices.IndexFunc(c.hosts, func(h *keyHost) bool { return h.address == address }); at >= 0 {
		return c.hosts[at], nil
	}
	client, err := c.Client(address)
	if err != nil {
		return nil, err
	}
	c.hosts = append(c.hosts, &keyHost{address: address, client: client})
	return c.hosts[len(c.hosts)-1], nil
}

func (c *keyCall) partOf(key *protocol.Layout, index int) (*keyHost, reads.Part, error) {
	partition := key.Parts[index].Partition
	host, err := c.hostOf(partition)
	return host, reads.Part{At: c.Routes.Partitions[partition].At, Key: key.ID}, err
}

func (c *keyCall) askDirectory(request, reply any) ([]byte, error) {
	host, err := c.hostOf(protocol.DirectoryPartition)
	if err != nil {
		return nil, err
	}
	data, err := host.client.Call(request, nil, reply, nil)
	if err == nil {
		c.replies++
	}
	return data, err
}

// exchange keeps one request open at every host, until none has more. ask sends a host's next, and returns what receives
// the reply to that, or nil if there is none.
func (c *keyCall) exchange(ask func(*keyHost) (receive func() error, err error)) (err error) {
	awaited := make([]func() error, len(c.hosts))
	for open := true; open; {
		open = false
		for i, host := range c.hosts {
			if awaited[i] != nil {
				if err := awaited[i](); err != nil {
					return err
				}
				c.replies++
			}
			if awaited[i], err = ask(host); err != nil {
				return err
			}
			open = open || awaited[i] != nil
		}
	}
	return nil
}

var replyMemory = sync.Pool{New: func() any { return new([]byte) }}

// receiveInto reads a reply whose data must fill into.
func (h *keyHost) receiveInto(into []byte) error {
	data, err := h.client.Receive(nil, into[:len(into):len(into)])
	if err == nil && len(data) != len(into) {
		return wire.Malformed("the server at %s sent %d bytes, of %d that it was asked for", h.address, len(data), len(into))
	}
	return err
}

// receiveAndDeal lends deal a reply of so many bytes.
func (h *keyHost) receiveAndDeal(bytes int, deal func([]byte)) error {
	memory := replyMemory.Get().(*[]byte)
	defer replyMemory.Put(memory)
	*memory = slices.Grow((*memory)[:0], bytes)[:bytes]
	err := h.receiveInto(*memory)
	if err == nil {
		deal(*memory)
	}
	return err
}

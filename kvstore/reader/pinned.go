package reader

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

var errGone = errors.New("the version was replaced while it was being read")

// mostPieces bounds a recipe, far above what a server makes.
const mostPieces = 256

// pinned is one version at the servers, for one attempt. Once it is pinned, it is safe for concurrent use.
type pinned struct {
	reads.Found

	attempt *Attempt
	// Each server has a connection for questions, which holds the pins, and one for pieces, so that no question waits behind those.
	control, data connections
	// asking is held while a control connection is in use.
	asking sync.Mutex
}

// connections has at most one to each server. It is safe for concurrent use.
type connections struct{ byAddress sync.Map }

func (c *connections) to(attempt *Attempt, address string) (*gateway.Client, error) {
	dial, _ := c.byAddress.LoadOrStore(address, sync.OnceValues(func() (*gateway.Client, error) { return attempt.Client(address) }))
	return dial.(func() (*gateway.Client, error))()
}

func newPinned(attempt *Attempt) *pinned { return &pinned{attempt: attempt} }

// askDirectory makes a request of the server that numbers the versions.
func (p *pinned) askDirectory(request, reply any) error {
	client, err := p.directory()
	if err != nil {
		return err
	}
	p.asking.Lock()
	defer p.asking.Unlock()
	_, err = client.Call(request, nil, reply, nil)
	return err
}

func (p *pinned) directory() (*gateway.Client, error) {
	return p.control.to(p.attempt, p.attempt.Routes.Partitions[protocol.DirectoryPartition].Address)
}

// await finds the newest version, once that is after newerThan or the deadline has passed.
func (p *pinned) await(newerThan int64, deadline time.Time) error {
	routes := p.attempt.Routes.Partitions
	for {
		request := reads.Latest{At: routes[protocol.DirectoryPartition].At, NewerThan: newerThan, Within: time.Until(deadline)}
		if request.Within <= 0 {
			request.NewerThan, request.Within = -1, 0
		}
		p.Found = reads.Found{}
		if err := p.askDirectory(request, &p.Found); err != nil {
			return err
		}
		if p.Number > newerThan {
			break
		}
		p.attempt.Progressed()
		if !time.Now().Before(deadline) {
			return nil
		}
	}
	unknown := func(partition int) bool { return partition < 0 || partition >= len(routes) }
	if p.Bytes < 0 || p.ManifestBytes < 0 || p.ManifestBytes > versions.MaxManifestBytes || len(p.Partitions) == 0 || slices.ContainsFunc(p.Partitions, unknown) {
		return wire.Malformed("the servers give version %d an impossible size or place", p.Number)
	}
	return nil
}

func (p *pinned) routeOf(block int) reads.Route {
	return p.attempt.Routes.Partitions[p.Partitions[block%len(p.Partitions)]]
}

// parts counts the partitions that hold a block. Part i holds block i.
func (p *pinned) parts() int { return min(len(p.Partitions), p.Blocks()) }

// pin asks every part to keep the version, or to go on keeping it.
func (p *pinned) pin() error {
	_, err := p.plan(nil)
	return err
}

// plan gives a recipe for each block. It asks every part, and so renews every pin. After errGone, no reply is outstanding.
func (p *pinned) plan(blocks []reads.Held) ([]reads.Recipe, error) {
	requests, clients := make([]reads.Plan, p.parts()), make([]*gateway.Client, p.parts())
	for _, held := range blocks {
		request := &requests[held.Block%len(requests)]
		request.Blocks = append(request.Blocks, held)
	}
	p.asking.Lock()
	defer p.asking.Unlock()
	for part := range requests {
		route := p.routeOf(part)
		requests[part].At, requests[part].Version = route.At, p.ID
		var err error
		if clients[part], err = p.control.to(p.attempt, route.Address); err == nil {
			err = clients[part].Send(requests[part], nil)
		}
		if err != nil {
			return nil, err
		}
	}
	replies := make([]reads.Planned, len(requests))
	for part, client := range clients {
		if _, err := client.Receive(&replies[part], nil); err != nil {
			return nil, err
		}
	}
	if slices.ContainsFunc(replies, func(reply reads.Planned) bool { return reply.Gone }) {
		return nil, errGone
	}
	recipes := make([]reads.Recipe, len(blocks))
	for i, held := range blocks {
		reply := &replies[held.Block%len(replies)]
		if len(reply.Recipes) == 0 || !fits(reply.Recipes[0], held, p.BlockSize(held.Block)) {
			return nil, wire.Malformed("a server's recipe for block %d of version %d does not fit it", held.Block, p.Number)
		}
		recipes[i], reply.Recipes = reply.Recipes[0], reply.Recipes[1:]
	}
	return recipes, nil
}

func fits(recipe reads.Recipe, held reads.Held, size int) bool {
	switch {
	case len(recipe.Pieces) == 0:
		return recipe.Result == held.Fingerprint
	case !recipe.Deltas:
		return len(recipe.Pieces) == 1 && recipe.Pieces[0].Bytes == size
	}
	return len(recipe.Pieces) <= mostPieces &&
		!slices.ContainsFunc(recipe.Pieces, func(piece reads.Piece) bool { return piece.Bytes < 0 || piece.Bytes > size })
}

// release ends the pins. Closing a connection does that too, so it cannot fail.
func (p *pinned) release() {
	var told []*gateway.Client
	for part := range p.parts() {
		client, err := p.control.to(p.attempt, p.routeOf(part).Address)
		if err == nil && !slices.Contains(told, client) {
			_ = client.Send(reads.Unpin{}, nil) // Receive then fails too.
			told = append(told, client)
		}
	}
	for _, client := range told {
		if _, err := client.Receive(nil, nil); err != nil {
			client.Close()
		}
	}
}

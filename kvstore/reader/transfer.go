package reader

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

const (
	// windowBytes bounds the pieces that have been asked for and not yet applied. Each counts as at least leastCharge.
	windowBytes, leastCharge = 16 << 20, 4 << 10
	// Blocks are hashed and planned in batches, which start small so that pieces flow early.
	firstBatch, largestBatch = 32, 512
	// mostWorkers bounds the goroutines that hash, and those that apply. More would only wait for memory.
	mostWorkers = 16
)

var errWrongBlock = errors.New("a block did not come out as the version has it")

var scratches = sync.Pool{New: func() any { return new([versions.BlockBytes]byte) }}

// transfer brings a destination to a version. Its stages run at once: hashing and planning, asking for pieces, and applying them.
type transfer struct {
	version *pinned
	into    *destination
	wrote   *atomic.Bool
	// relaying is nil if all pieces come from the servers, and go no further.
	relaying *relaying

	tasks *taskGroup
	// active ends when every block is in place, or the transfer has failed.
	active   context.Context
	servers  map[string]*queue[order]
	arrivals chan arrival
	// applied has the charge of each block that is done.
	applied chan int
}

// change is a block that differs from the version's.
type change struct {
	block   int
	recipe  reads.Recipe
	wants   []*want
	missing atomic.Int32
}

// want is one piece of a change. It may be asked of two sources, and the first to arrive counts.
type want struct {
	reads.Piece
	change  *change
	arrived atomic.Bool
	data    []byte
}

func (w *want) name() reads.Wanted { return reads.Wanted{Block: w.change.block, Digest: w.Digest} }

type arrival struct {
	want *want
	data []byte
	// from is nil for a server.
	from *leader
}

func newChange(block int, recipe reads.Recipe) *change {
	c := &change{block: block, recipe: recipe}
	for _, piece := range recipe.Pieces {
		c.wants = append(c.wants, &want{Piece: piece, change: c})
	}
	c.missing.Store(int32(len(c.wants)))
	return c
}

func (c *change) charge() (bytes int) {
	for _, piece := range c.recipe.Pieces {
		bytes += max(piece.Bytes, leastCharge)
	}
	return bytes
}

func newTransfer(version *pinned, into *destination, wrote *atomic.Bool) *transfer {
	return &transfer{version: version, into: into, wrote: wrote, servers: map[string]*queue[order]{},
		arrivals: make(chan arrival, mostTakePieces), applied: make(chan int, windowBytes/leastCharge)}
}

func workersFor(blocks int) int { return min(runtime.GOMAXPROCS(0), mostWorkers, blocks) }

func (t *transfer) run() error { return t.runFrom(func() (int, error) { return 0, nil }) }

// runFrom has begin choose the first block. It returns once nothing touches the destination any more.
func (t *transfer) runFrom(begin func() (int, error)) error {
	t.tasks = newTaskGroup(t.version.attempt.Context)
	active, finish := context.WithCancel(t.tasks.ctx)
	defer finish()
	t.active = active
	for part := range t.version.parts() {
		t.servers[t.version.routeOf(part).Address] = newQueue[order]()
	}
	for address, orders := range t.servers {
		t.tasks.start(func() error { return t.takeFrom(address, orders) })
	}
	for range workersFor(t.into.blocks()) {
		t.tasks.start(t.applyArrivals)
	}
	batches := make(chan []*change, 1)
	t.tasks.start(t.keepPins)
	t.tasks.start(func() error {
		start, err := begin()
		if err != nil {
			return err
		}
		return t.planAll(start, batches)
	})
	t.tasks.start(func() error {
		t.dispatch(batches)
		finish()
		return nil
	})
	return t.tasks.wait()
}

// keepPins shows the servers that the reader is alive, however long the pieces of one batch take.
func (t *transfer) keepPins() error {
	for {
		select {
		case <-t.active.Done():
			return nil
		case <-time.After(gateway.LongestWait):
		}
		if err := t.version.pin(); err != nil && (t.active.Err() == nil || !errors.Is(err, errGone)) {
			return err
		}
	}
}

// planAll goes once round the destination's blocks, from start.
func (t *transfer) planAll(start int, batches chan<- []*change) error {
	count := t.into.blocks()
	for done, size := 0, firstBatch; done < count; size = min(2*size, largestBatch) {
		var blocks []int
		for ; done < count && len(blocks) < size; done++ {
			blocks = append(blocks, (start+done)%count)
		}
		recipes, err := t.plan(blocks)
		if err != nil {
			return err
		}
		var batch []*change
		var unchanged []int
		for i, recipe := range recipes {
			if len(recipe.Pieces) > 0 {
				batch = append(batch, newChange(t.into.first+blocks[i], recipe))
			} else {
				unchanged = append(unchanged, blocks[i])
			}
		}
		if t.relaying != nil {
			t.relaying.offer.Settle(unchanged...)
		}
		select {
		case batches <- batch:
		case <-t.active.Done():
			return nil
		}
	}
	close(batches)
	return nil
}

// plan hashes blocks of the destination, and gives a recipe for each. That of a repeat is empty.
func (t *transfer) plan(blocks []int) ([]reads.Recipe, error) {
	var held []reads.Held
	for _, block := range blocks {
		if !t.into.isRepeat(block) {
			held = append(held, reads.Held{Block: t.into.first + block})
		}
	}
	hashing := newTaskGroup(t.active)
	var next atomic.Int64
	for range workersFor(len(held)) {
		hashing.start(func() error {
			scratch := scratches.Get().(*[versions.BlockBytes]byte)
			defer scratches.Put(scratch)
			for i := next.Add(1) - 1; i < int64(len(held)); i = next.Add(1) - 1 {
				held[i].Fingerprint = versions.FingerprintOf(t.into.image.Read(held[i].Block-t.into.first, scratch[:]))
			}
			return nil
		})
	}
	if err := hashing.wait(); err != nil {
		return nil, err
	}
	planned, err := t.version.plan(held)
	if err != nil {
		return nil, err
	}
	recipes := make([]reads.Recipe, len(blocks))
	for i, block := range blocks {
		if !t.into.isRepeat(block) {
			recipes[i], planned = planned[0], planned[1:]
		}
	}
	return recipes, nil
}

// dispatch asks for each change's pieces as the window has room, and returns when all are applied or the transfer has failed.
func (t *transfer) dispatch(batches <-chan []*change) {
	var waiting []*change
	for charged := 0; batches != nil || len(waiting) > 0 || charged > 0; {
		var wants []*want
		for ; len(waiting) > 0 && charged < windowBytes; waiting = waiting[1:] {
			charged += waiting[0].charge()
			wants = append(wants, waiting[0].wants...)
			waiting[0] = nil // or the batch would hold its pieces
		}
		if t.relaying == nil {
			t.askServers(wants, nil)
		} else if len(wants) > 0 {
			t.relaying.wants.push(wants...)
		}
		more := batches
		if len(waiting) > 0 {
			more = nil
		}
		select {
		case batch, open := <-more:
			waiting = batch
			if !open {
				batches = nil
			}
		case charge := <-t.applied:
			charged -= charge
		case <-t.active.Done():
			return
		}
	}
}

func (t *transfer) deliver(next arrival) {
	select {
	case t.arrivals <- next:
	case <-t.active.Done():
	}
}

func (t *transfer) applyArrivals() error {
	scratch := scratches.Get().(*[versions.BlockBytes]byte)
	defer scratches.Put(scratch)
	for {
		select {
		case <-t.active.Done():
			return nil
		case next := <-t.arrivals:
			if err := t.accept(next, scratch[:]); err != nil {
				return err
			}
		}
	}
}

func (t *transfer) accept(next arrival, scratch []byte) error {
	w := next.want
	// A server's connection is authenticated, so the block's fingerprint is check enough for its pieces.
	if next.from != nil && !next.from.verify(w, next.data) || w.arrived.Swap(true) {
		return nil
	}
	w.data = next.data
	if t.relaying != nil {
		t.relaying.offer.Add(w.name(), w.data)
	}
	if w.change.missing.Add(-1) > 0 {
		return nil
	}
	if t.relaying != nil {
		t.relaying.offer.Settle(w.change.block)
	}
	if err := t.apply(w.change, scratch); err != nil {
		return err
	}
	t.version.attempt.Progressed()
	t.applied <- w.change.charge()
	return nil
}

func (t *transfer) apply(c *change, scratch []byte) error {
	block, data := c.block-t.into.first, c.wants[0].data
	if c.recipe.Deltas {
		t.wrote.Store(true) // Most blocks are patched where they lie.
		data = t.into.image.Read(block, scratch)
		for _, delta := range c.wants {
			if versions.Patch(data, delta.data) != nil {
				return errWrongBlock
			}
		}
	}
	if versions.FingerprintOf(data) != c.recipe.Result {
		return errWrongBlock
	}
	t.wrote.Store(true)
	t.into.image.Write(block, data)
	for _, each := range c.wants {
		each.data = nil
	}
	return nil
}

package worker

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/versions"
)

const (
	verbPublish = "publish"
	// A publish hashes one batch of blocks while earlier ones travel. So it has at most 16 MiB unanswered.
	batchBlocks   = 16
	batchesAtOnce = 4
	// mostHashers hash faster than a link carries.
	mostHashers = 8
	// publishWindDown is how long the servers have to answer what a cancelled publish has sent.
	publishWindDown = 2 * time.Second
)

// publisher is what a store keeps between publishes.
type publisher struct {
	count uint64
	// last stands for the latest publish, which the next waits for.
	last *milestone
	// greeted is set once the loop that numbers versions is sure to know the store, and so to answer for a lost publisher.
	greeted bool
	// sender is that of the publish in progress, or nil.
	sender *sender
}

// publication is one Publish. It needs no other member, and holds up only this worker's barriers, close and later publishes.
type publication struct {
	*procedure
	pending milestone
	sender  *sender
	head    versions.Head
	// partitions hold the blocks in turn.
	partitions []int
	// claimed is set by whichever comes first: its turn to use the caller's arrays, or its cancellation.
	claimed atomic.Bool
}

// Publish makes the arrays the store's next version, and sets number before the task completes. Until then the arrays
// must not change. A lack of memory on a server fails only the publish. Cancelling it makes no version, unless that
// is being numbered already. It fails the store only if a server is silent, since nothing else gets the arrays back.
func (s *Store) Publish(arrays []versions.Array, number *int64) (*node.Task, error) {
	sorted, err := versions.Sorted(arrays)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	p := &publication{procedure: s.newProcedure(ctx, verbPublish), pending: milestone{name: verbPublish}}
	p.background = true
	var earlier *milestone
	var writing *batch
	err = s.locked(func() error {
		if err := s.checkKeyed(); err != nil {
			return err
		}
		s.Begin(&p.pending.Request, &p.pending)
		p.pending.servers = s.servers()
		earlier, s.publisher.last = s.publisher.last, &p.pending
		writing = s.writing.join()
		return nil
	})
	if err != nil {
		cancel()
		return nil, err
	}
	var task *node.Task
	task = node.NewTask(func() {
		cancel()
		if !p.claimed.Swap(true) {
			task.Complete(errCancelled(verbPublish))
		} else if !task.Wait(publishWindDown) {
			s.Abort("its publish was cancelled while a server did not answer")
		}
	})
	end := func(outcome error) {
		s.Node.Loop.Do(func() {
			p.sender.close(func() {
				p.pending.Complete(nil)
				if !s.abandoned {
					writing.leave()
				}
			})
		})
		p.pending.Wait(loop.Forever)
		task.Complete(outcome)
		cancel()
	}
	s.goProcedure(end, func() error {
		if earlier != nil {
			earlier.Wait(loop.Forever)
		}
		if p.claimed.Swap(true) {
			return errCancelled(verbPublish)
		}
		err := p.run(sorted)
		if err == nil {
			*number = p.head.Number
		}
		return err
	})
	return task, nil
}

func (p *publication) run(sorted []versions.Array) error {
	if err := p.begin(); err != nil {
		return err
	}
	manifest, arrays := versions.Lay(sorted)
	encoded, err := manifest.Encode()
	if err != nil {
		return err
	}
	p.head.Bytes, p.head.ManifestBytes = arrays.Bytes(), int64(len(encoded))
	listing := new(versions.Image)
	listing.Append(encoded)
	err = p.putBlocks(func(block int) []byte {
		if block < p.head.ArrayBlocks() {
			return arrays.Read(block, nil)
		}
		return listing.Read(block-p.head.ArrayBlocks(), nil)
	})
	if err == nil && p.ctx.Err() != nil {
		err = errCancelled(verbPublish)
	}
	if err == nil {
		err = p.number()
	}
	// Without a number, this drops the drafts.
	var fates []addressed
	for _, partition := range p.partitions {
		fates = append(fates, addressed{partition, &protocol.Numbered{Version: p.head.ID, Number: p.head.Number}})
	}
	if failure := p.ask(fates, nil)(); failure != nil || err == nil {
		return failure
	}
	return fmt.Errorf("publish of %d bytes made no version, and readers still get the last: %w", p.head.Bytes, err)
}

// begin gives the version an ID that no other of the store has, and that is the same in each run of a simulation.
func (p *publication) begin() error {
	s, greeted := p.store, false
	err := p.locked(func() error {
		s.connect()
		s.publisher.count++
		unique := versions.FingerprintOf(wire.Fields(nil).Int(s.Rank).Int(s.links.greet().Incarnation).Int(int(s.publisher.count)))
		p.head.ID = binary.LittleEndian.Uint64(unique[:])>>1 | 1
		p.partitions = server.VersionPartitions(s.Node.Site, s.Servers, s.links.routes)
		p.sender = s.newSender()
		greeted, s.publisher.greeted = s.publisher.greeted, true
		return nil
	})
	if err != nil || greeted {
		return err
	}
	return p.ask([]addressed{{protocol.DirectoryPartition, new(protocol.Fence)}}, nil)()
}

// ask sends requests, whose data is lent until wait has returned.
func (p *publication) ask(requests []addressed, take replyTaker) (wait func() error) {
	var q *query
	err := p.locked(func() error {
		q = p.store.beginQuery(verbPublish, take)
		for _, request := range requests {
			p.sender.send(q, request)
		}
		p.store.PostponeClose()
		return nil
	})
	return func() error {
		if err != nil {
			return err
		}
		q.Wait(loop.Forever)
		return q.Result()
	}
}

// putBlocks returns once every block that it has sent is answered, also if one is refused or the publish is cancelled.
func (p *publication) putBlocks(read func(block int) []byte) (err error) {
	var waits []func() error
	for first := 0; first < p.head.Blocks() && err == nil && p.ctx.Err() == nil; first += batchBlocks {
		puts := hashBlocks(first, min(batchBlocks, p.head.Blocks()-first), read)
		requests := make([]addressed, len(puts))
		for i := range puts {
			puts[i].Version = p.head.ID
			requests[i] = addressed{p.partitions[puts[i].Block%len(p.partitions)], &puts[i]}
		}
		waits = append(waits, p.ask(requests, nil))
		if len(waits) == batchesAtOnce {
			err = waits[0]()
			waits = waits[1:]
		}
	}
	for _, wait := range waits {
		err = cmp.Or(err, wait())
	}
	return err
}

func (p *publication) number() error {
	publish := &protocol.Publish{Head: p.head, Partitions: p.partitions}
	err := p.ask([]addressed{{protocol.DirectoryPartition, publish}}, func(_ int, reply protocol.Message) error {
		numbered, expected := reply.(*protocol.Numbered)
		if !expected {
			return wire.Malformed("a publish got a reply of type %T", reply)
		}
		p.head.Number = numbered.Number
		return nil
	})()
	if err == nil && p.head.Number == 0 {
		return status.Errorf(status.PeerLost, "the job has dropped this worker")
	}
	return err
}

// hashBlocks uses several cores, and no loop. Only a block that spans arrays is copied.
func hashBlocks(first, count int, read func(block int) []byte) []protocol.PutBlock {
	puts := make([]protocol.PutBlock, count)
	var taken atomic.Int64
	var hashers sync.WaitGroup
	work := func() {
		for i := int(taken.Add(1)) - 1; i < count; i = int(taken.Add(1)) - 1 {
			data := read(first + i)
			puts[i] = protocol.PutBlock{Block: first + i, Fingerprint: versions.FingerprintOf(data), Digest: versions.DigestOf(data), Data: data}
		}
	}
	for range min(runtime.GOMAXPROCS(0), mostHashers, count/4) - 1 {
		hashers.Go(work)
	}
	work()
	hashers.Wait()
	return puts
}

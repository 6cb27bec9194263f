package server

import (
	"fmt"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/shard"
)

// hosted is a shard with the streams that carry its answers.
type hosted struct {
	group     *group
	partition int
	shard     *shard.Shard
	readers   []*reader // by member, as they are needed
	active    bool      // it is in group.active
	freed     bool
	// awaitsDisk is set while it is in disk.waiting.
	awaitsDisk bool
	// reads of its snapshot wait here for the disk. The saving worker bounds them.
	reads fifo.Queue[waitingRead]

	// The rest is for a replicated group. settling has the functions that wait for a count in Effects.Settled.
	copy       *shard.Copy
	unresolved bool
	settling   fifo.Queue[func()]
}

func (h *hosted) receive(member int, ticket uint64, message protocol.Message) error {
	switch message := message.(type) {
	case *protocol.DescribeSnapshot:
		h.describeSnapshot(member, ticket, message)
		return nil
	case *protocol.ReadSnapshot:
		if h.reads.Len() > 0 || !h.fetch(message) {
			h.reads.Push(waitingRead{member, h.group.members[member].peer, ticket, protocol.Clone(message).(*protocol.ReadSnapshot)})
			return nil
		}
		return h.readSnapshot(member, ticket, message)
	}
	return h.step(shard.Event{Member: member, Ticket: ticket, Body: message})
}

// step gives the shard one event, and performs the effects. An answer is left in the server's effects.
func (h *hosted) step(event shard.Event) error {
	g := h.group
	effects := &g.server.effects
	effects.Reset()
	if h.freed || g.failure != nil {
		return nil
	}
	switch event.Body.(type) {
	case *protocol.Push, *protocol.PushRows:
		event.Now = g.server.site.Now().UnixNano()
	}
	err := h.shard.Step(event, effects)
	for _, send := range effects.Sends {
		if send.ToPart {
			g.postToPart(h.shard.Layout(), send.To, send.Message)
		} else {
			g.post(send.To, h.address(send.Ticket), send.Message)
		}
		send.Memory.Release()
	}
	for _, readable := range effects.Readable {
		h.wake(readable)
	}
	for _, offer := range effects.Offers {
		g.server.program.offer(h, offer)
	}
	if effects.AwaitsDisk {
		g.server.disk.await(h)
	}
	if h.copy != nil {
		h.replicate(effects)
	}
	if effects.Failure != nil {
		g.fail(effects.Failure)
	}
	g.server.closedRounds += uint64(effects.ClosedRounds)
	if h.shard.Active() && !h.active {
		h.active = true
		g.active = append(g.active, h)
	}
	return err
}

func (h *hosted) replicate(effects *shard.Effects) {
	for _, record := range effects.Records {
		if effects.Failure == nil {
			h.group.epoch.propose(h, record)
		} else {
			record.Release()
		}
	}
	if effects.Resolved {
		h.group.epoch.resolved(h)
	}
	for range effects.Settled {
		h.settling.Pop()()
	}
}

// drop frees a shard whose key is gone.
func (h *hosted) drop() {
	h.free()
	if h.copy == nil {
		return
	}
	h.group.epoch.proposeMessage(h, new(protocol.Drop))
	h.group.epoch.resolved(h)
	for h.settling.Len() > 0 {
		h.settling.Pop()()
	}
}

// notify is step for an event that is no message, and so cannot break the protocol.
func (h *hosted) notify(member int, body any) { _ = h.step(shard.Event{Member: member, Body: body}) }

func (h *hosted) address(ticket uint64) protocol.Address {
	return protocol.Address{Key: h.shard.Layout().ID, Partition: h.partition, Ticket: ticket}
}

func (h *hosted) free() {
	g := h.group
	h.freed = true
	h.shard.EndWatches()
	h.shard.Free()
	if h.active {
		g.active = slices.DeleteFunc(g.active, func(other *hosted) bool { return other == h })
	}
}

func (h *hosted) wait() scheduler.Wait {
	nodes, since := h.shard.Wait()
	if len(nodes) == 0 {
		return scheduler.Wait{}
	}
	key := h.shard.Layout()
	wait := scheduler.Wait{What: "key " + key.Name, In: fmt.Sprintf("store %d", h.group.CustomerID), Late: true, Awaiting: nodes}
	if key.IsReduction() {
		wait.What = key.Name
	}
	if since != 0 {
		wait.Seconds = h.group.server.site.Now().Sub(time.Unix(0, since)).Seconds()
	}
	return wait
}

// reader draws a member's answers from a shard as its link has room, so that none waits in a queue.
type reader struct {
	hosted *hosted
	member int
	peer   *loop.Peer
	stream loop.Stream
}

func (h *hosted) wake(readable shard.Readable) {
	if h.readers == nil {
		h.readers = make([]*reader, len(h.group.members))
	}
	r, peer := h.readers[readable.Member], h.group.members[readable.Member].peer
	if r == nil || r.peer != peer {
		r = &reader{hosted: h, member: readable.Member, peer: peer}
		r.stream.Open(peer, r, readable.Priority)
		h.readers[readable.Member] = r
	} else if readable.Begins {
		r.stream.Requeue(readable.Priority)
	}
	r.stream.Wake()
}

// Next implements loop.Source.
func (r *reader) Next(frame *wire.Frame) (transport.Lender, bool) {
	h := r.hosted
	if h.group.members[r.member].peer != r.peer {
		return nil, false // The answers are now for its replacement.
	}
	h.notify(r.member, shard.Writable{})
	server := h.group.server
	if server.effects.Memory == nil {
		return nil, false
	}
	server.answers.Encode(frame, wire.ServiceKeyWorker, h.group.address(h.address(0)), &server.effects.Answer)
	return server.effects.Memory, true
}

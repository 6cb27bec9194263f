package kvstore

import (
	"cmp"

	"github.com/gradwire/gradwire/core/engine"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/trace"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/round"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/table"
)

// access is a call's use of one key.
type access struct {
	call *call
	key  *entry
	// spec is that of the values, which may not be the key's.
	spec         tensor.Spec
	table        *table.Spec
	values, outs []tensor.Tensor
	// In a call by rows, each of the values or outs has its ids.
	ids      []tensor.Tensor
	rows     *rows.Selection
	settings *optim.Settings
	codec    *compress.Settings
	nonce    uint64
	// round is the one pushed to. bound is the first that a pull does not wait for.
	round, bound round.Round
	// forfeit, if set, goes to the servers in place of the values.
	forfeit error
	// void discards the answer to the pull.
	void bool
	span *trace.Span
}

// start queues an access whose key has a layout.
func (a *access) start() {
	c, key := a.call, a.key
	defer c.Release()
	if c.verb == verbInit {
		if !a.fits() {
			a.fail(a.mismatch("called init again with"))
		}
		return
	}
	if key.async() && !a.fits() {
		a.fail(a.mismatch("pushed")) // no round waits for it
		return
	}
	a.round = key.upcoming(c.step)
	if a.bound = a.round; a.values != nil {
		a.bound, key.next = a.round.Next(), a.round.Next()
		key.carried.count(a.round.Step)
	}
	if key.faults != nil {
		a.fail(key.faults.report(a.bound))
	}
	if !a.fits() {
		a.forfeitRound("pushed")
	} else if a.rows != nil {
		a.rows.Split(len(key.channels), key.partOf)
	} else if a.codec != nil {
		a.nonce = key.nonce()
	}
	a.enqueue()
}

func (a *access) fail(failure error) {
	if failure != nil {
		a.call.failure, a.void = cmp.Or(a.call.failure, failure), true
	}
}

// forfeitRound spends the access's round on telling the other members, who would otherwise wait for it.
func (a *access) forfeitRound(verb string) {
	key := a.key
	a.forfeit, a.outs = a.mismatch(verb), nil
	a.fail(a.forfeit)
	if key.faults = key.store.faultsOf(key.layout.ID); !a.round.Before(key.faults.heard) {
		key.faults.own = append(key.faults.own, a.round)
	}
}

func (a *access) enqueue() {
	a.span.Round(a.round.Step, a.round.Turn)
	for i := range a.key.channels {
		a.key.channels[i].enqueue(a)
	}
}

// place takes a key's layout, and starts the accesses that waited for it. The first is the init that asked.
func (e *entry) place(layout *protocol.Layout, creates bool) {
	s := e.store
	first, later := e.backlog[0], e.backlog[1:]
	e.layout, e.spec, e.table, e.backlog, e.faults = layout, layout.Spec, layout.Table, nil, s.faults[layout.ID]
	e.openChannels()
	delete(s.placing, e.name)
	s.placed[layout.ID] = e
	switch {
	case creates:
		first.enqueue()
		first.call.unsent++ // until the commit
		e.creating = len(e.channels)
	case first.fits():
	case e.async() || s.observing():
		first.forfeit = first.mismatch("called init with")
		first.fail(first.forfeit)
	default:
		first.round = e.upcoming(first.call.step)
		e.next = first.round.Next()
		first.forfeitRound("called init with")
		first.enqueue()
	}
	first.call.Release()
	for _, a := range later {
		if first.forfeit == nil {
			a.start()
			continue
		}
		// Its arguments were checked against the wrong spec.
		a.fail(first.forfeit)
		a.call.Release()
	}
}

// created commits the key once every server has its first value, which lets the other members' init complete.
func (e *entry) created(init *call) {
	if e.creating--; e.creating > 0 {
		return
	}
	s := e.store
	var peers []*engine.Peer
	for i := range e.channels {
		peers = append(peers, e.channels[i].peer)
	}
	engine.Fence(peers, func() {
		if !s.abandoned {
			s.server(0).Post(&wire.Frame{Header: s.header(protocol.Commit, e.layout.ID), Meta: wire.Fields(nil).Text(e.name)})
			init.Release()
		}
	})
}

// expect counts frames that the access is to send, and answers that it is to get.
func (a *access) expect(frames, answers int) {
	a.span.Expect(frames, answers)
	a.call.unsent += frames
	a.call.unanswered += answers
}

func (a *access) answered(bytes int) {
	a.span.Answered(bytes)
	a.call.unanswered--
	a.call.completeIfDone()
}

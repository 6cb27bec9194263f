package worker

import (
	"cmp"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/observe/trace"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
)

// access is a call's use of one key.
type access struct {
	call *call
	key  *entry
	// form is that of the values, which may not be the key's.
	form         protocol.Form
	values, outs []tensor.Tensor
	// In a call by rows, each of the values or outs has its ids.
	ids      []tensor.Tensor
	rows     *rows.Selection
	settings *optim.Settings
	// classChanges is the key's count when the call was made.
	classChanges uint64
	codec        *compress.Settings
	nonce        uint64
	// round is the one pushed to. bound is the first that a pull does not wait for.
	round, bound protocol.Round
	// forfeit, if set, goes to the servers in place of the values.
	forfeit error
	// void discards the answer to the pull.
	void bool
	// begun is set once some of the push has gone, and admitted once a staged push has its room in the window.
	begun, admitted bool
	// committedParts counts those that no longer need a replicated store's push.
	committedParts int

	claim collective.Claim
	span  *trace.Span
}

func (a *access) startOncePlaced() {
	if a.key.usable() {
		a.start()
	} else {
		a.key.waiting = append(a.key.waiting, a)
	}
}

// fits reports whether an access is of the key's form.
func (a *access) fits() bool { return a.form.Agrees(a.key.Form) }

func (a *access) mismatch(verb string) error {
	e, members := a.key, a.key.store.Members
	if e.Table != nil || a.form.Table != nil {
		return status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d %s %v, but rank %d initialized it as %v; "+
			"make the same init or init_table call on every worker", e.name, members[e.store.Rank], verb, a.form, members[0], e.Form)
	}
	return status.Errorf(status.Mismatch, "workers disagree on key %s: rank %d %s %v, but it holds the %v that rank %d initialized; "+
		"use one shape and dtype for the key on every worker", e.name, members[e.store.Rank], verb, a.form, e.Form, members[0])
}

func (a *access) pushes() bool { return a.values != nil && a.forfeit == nil && a.call.verb != verbInit }

// rule tells the servers what to do with the push.
func (a *access) rule() protocol.Rule {
	rule := protocol.Rule{Codec: a.codec.Encoded(), Nonce: a.nonce, Op: a.call.op, Barriers: a.call.barriers, Changes: a.classChanges}
	if a.settings != nil {
		rule.Optimizer = a.settings.Encoded()
	}
	return rule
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
	a.bound = a.round
	if a.values != nil {
		a.bound = a.round.Next()
		key.next = a.bound
		key.restoreResiduals()
		key.carried.count(a.round.Step)
	}
	if a.outs != nil {
		key.pulled = a.bound
		a.void = a.void || c.procedure != nil && c.verb == verbPull
	}
	if key.faults != nil {
		a.fail(key.faults.report(a.bound))
	}
	if !a.fits() {
		a.forfeitRound("pushed")
	} else if a.rows != nil {
		a.rows.Split(len(key.channels), key.layout.PartOfRow)
	} else if a.codec != nil {
		a.nonce = key.nonce()
	}
	a.enqueue()
	if a.values != nil && a.settings.Clips() {
		key.notePush(a.round)
	}
}

func (a *access) fail(failure error) {
	if failure != nil {
		a.call.failure = cmp.Or(a.call.failure, failure)
		a.void = true
	}
}

// forfeitRound spends the access's round on telling the other members, who would otherwise wait for it.
func (a *access) forfeitRound(verb string) {
	key := a.key
	a.forfeit = a.mismatch(verb)
	a.outs = nil
	a.fail(a.forfeit)
	key.faults = key.store.faultsOf(key.layout.ID)
	if !a.round.Before(key.faults.heard) {
		key.faults.own = append(key.faults.own, a.round)
	}
}

func (a *access) enqueue() {
	a.span.Round(a.round.Step, a.round.Turn)
	for i := range a.key.channels {
		a.key.channels[i].enqueue(a)
	}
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

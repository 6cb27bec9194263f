package worker

import (
	"cmp"
	"container/list"
	"errors"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// entry is what a worker knows of a key that it has initialized.
type entry struct {
	store     *Store
	name      string
	reduction bool
	loaded    bool // from some checkpoint
	// Form is what was given to init, until the layout brings the stored one.
	protocol.Form
	layout   *protocol.Layout
	grid     placement.Grid
	channels []channel // one for each part
	staged   bool      // see protocol.Layout.Staged
	// declaration is the ticket under which a replicated store keeps its Declare, until the layout comes.
	declaration uint64
	// creating counts, on the key's creator, the parts that may yet lack their first value.
	creating int
	waiting  []*access // until the key is usable, in call order

	// next is the round of this worker's next push, and pulled the first that none of its pulls has waited for.
	next, pulled protocol.Round
	faults       *faults
	settings     *optim.Settings // in force for the next push
	// classChanges counts this worker's changes of the optimizer's class, from none.
	classChanges uint64
	carried      carried
	clipped      clipped
	// procedure is the latest on this key that has yet to end. New calls on the key wait for it.
	procedure *keyProcedure
	// gathering is the access of the call being built, which a repeated key joins.
	gathering *access
	recency   *list.Element // among the hidden keys
}

// addEntry copies what it keeps: a call's keys and shapes are the caller's memory.
func (s *Store) addEntry(key Key, form protocol.Form) *entry {
	key.Name = strings.Clone(key.Name)
	form.Spec.Shape = slices.Clone(form.Spec.Shape)
	added := &entry{store: s, name: key.String(), Form: form, reduction: key.Reduced != ""}
	if added.reduction {
		s.hidden.add(added)
	} else {
		s.userKeys = append(s.userKeys, added)
		added.setOptimizer(s.defaultSettings)
	}
	s.keys[key] = added
	s.placing[added.name] = added
	s.tellDirectory(&protocol.Declare{Name: added.name, Form: form}, nil)
	added.declaration = s.tickets
	return added
}

// gridOf is the grid that the directory gives a key of this store.
func (s *Store) gridOf(spec tensor.Spec, reduction bool) placement.Grid {
	return placement.GridOf(spec, s.async() && !reduction)
}

func (e *entry) String() string { return "key " + e.name }

func (e *entry) async() bool { return e.store.async() && !e.reduction }

// usable reports whether every part of the key exists.
func (e *entry) usable() bool { return e.layout != nil && e.creating == 0 }

// idle reports whether no call is using the key.
func (e *entry) idle() bool {
	for i := range e.channels {
		if c := &e.channels[i]; c.sends.Len()+c.pulls.Len()+c.incoming.Len() > 0 {
			return false
		}
	}
	return e.usable()
}

// keeps reports whether the store may have to send any of the key's parts something again, or is owed credit for that.
func (e *entry) keeps() bool {
	for i := range e.channels {
		if c := &e.channels[i]; len(c.kept)+c.resent.Len() > 0 || c.awaitsCredit() {
			return true
		}
	}
	return false
}

// upcoming is the round of this worker's next push, if that is made in the given step.
func (e *entry) upcoming(step uint32) protocol.Round {
	if e.reduction && !e.store.Elastic {
		return e.next
	}
	return protocol.Later(e.next, protocol.Round{Step: step})
}

func (e *entry) postToEveryPart(message protocol.Message) {
	for i := range e.channels {
		e.channels[i].post(message)
	}
}

func (e *entry) resume() {
	for i := range e.channels {
		e.channels[i].resume()
	}
}

// place takes the key's layout. The first access that waits for it is the init that asked.
func (e *entry) place(placed *protocol.Placed) {
	s, layout := e.store, placed.Layout
	init := e.waiting[0]
	e.waiting = e.waiting[1:]
	e.layout, e.Form, e.grid = layout, layout.Form, layout.Grid
	e.staged = layout.Staged(&s.links.spec)
	if resumed := placed.Progress; resumed != (protocol.Progress{}) {
		e.next = resumed.Next
		e.carried = carried{pushes: resumed.Pushes, counted: true, step: resumed.Next.Step}
	}
	e.faults = s.faults[layout.ID]
	e.channels = make([]channel, len(layout.Parts))
	for i := range e.channels {
		e.channels[i].open(e, i)
	}
	if declaration := s.recovery.requests[e.declaration]; declaration != nil {
		s.discard(declaration)
	}
	delete(s.placing, e.name)
	s.placed[layout.ID] = e
	if (layout.MayRefuse() || layout.Table != nil && layout.Table.Tiered()) && !e.async() {
		s.voting = append(s.voting, e)
	}
	switch {
	case placed.Creator:
		e.creating = len(e.channels)
		init.enqueue()
		return
	case init.fits():
	case e.async() || s.observing():
		init.forfeit = init.mismatch("called init with")
		init.fail(init.forfeit)
	default:
		init.round = e.upcoming(init.call.step)
		e.next = init.round.Next()
		init.forfeitRound("called init with")
		init.enqueue()
	}
	e.finishInit(init)
}

// partCreated follows a part's word that it has its first value. After the last, the key is committed,
// which lets the other members' init complete.
func (e *entry) partCreated(init *access) {
	if e.creating > 1 {
		e.creating--
		return
	}
	e.store.tellDirectory(&protocol.Commit{Name: e.name, ID: e.layout.ID}, func() {
		e.creating = 0
		e.finishInit(init)
	})
}

// finishInit starts the accesses that waited for the key.
func (e *entry) finishInit(init *access) {
	later := e.waiting
	e.waiting = nil
	e.announceClass()
	init.call.Release()
	for _, a := range later {
		if init.forfeit == nil {
			a.start()
			continue
		}
		// Its arguments were checked against the wrong form.
		a.fail(init.forfeit)
		a.call.Release()
	}
	e.store.measure()
}

// abandon gives back the key's memory.
func (e *entry) abandon() {
	e.carried.drop()
	for i := range e.channels {
		c := &e.channels[i]
		if e.async() && !e.staged {
			c.reportTornPush()
		}
		c.abandon()
		c.dropHistory()
	}
}

// reportTornPush fails an asynchronous store, which outlives this worker, if the part may lack some of a push.
// The part's link may be the one that broke, so every part is told. So is the scheduler, since all of them may have.
func (c *channel) reportTornPush() {
	s := c.key.store
	report := func() {
		cause := cmp.Or(s.Failure(), errors.New("a link to a server broke while it closed the store"))
		torn := &protocol.Failure{Cause: status.Errorf(status.PeerLost, "rank %d stopped in the middle of a push of key %s: %v", s.Node.ID, c.key.name, cause)}
		s.ReportDamage(torn.Cause)
		for i := range c.key.channels {
			s.links.post(c.key.channels[i].peer, protocol.Address{}, torn)
		}
	}
	switch {
	case c.owesRestOfPush() || c.keptPushes() > 0: // A failover would lose what is not committed.
		report()
	case c.held.Len() > 0:
		// The link has taken all of the push, and the part has yet to confirm it.
		loop.Fence([]*loop.Peer{c.peer}, func() {
			if c.peer.Broken() {
				report()
			}
		})
	}
}

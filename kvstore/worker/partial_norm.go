package worker

import (
	"errors"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// A norm needs a push of every clipped key, so a worker that has pushed only some of them could wait for itself.
// A barrier, save or load therefore skips the rest, and any other call that would block on them is refused.

// errSkipped is the forfeit of an access that gives its round nothing, and does not fail it.
var errSkipped = errors.New("the round was skipped")

// backlog counts the clipped pushes that have been called in this step, and have yet to be measured.
func (e *entry) backlog() (count int) {
	step := e.store.step
	for _, round := range e.clipped.unmeasured {
		if round.Step == step {
			count++
		}
	}
	unstarted := e.waiting
	for _, holder := range e.store.holding {
		if holder.key == e {
			unstarted = slices.Concat(unstarted, holder.held)
		}
	}
	for _, a := range unstarted {
		if a.call.verb.pushes() && a.call.step == step && a.settings.Clips() {
			count++
		}
	}
	return count
}

// deepest is the greatest backlog of any key.
func (c *clipper) deepest() (depth int) {
	for _, key := range c.keys {
		depth = max(depth, key.backlog())
	}
	return depth
}

// skipUnpushed completes every norm that this worker has begun. Each skip takes the place of a push in its key's
// rounds, so the members stay in step whichever keys each has left out.
func (s *Store) skipUnpushed() {
	skips, depth := &call{store: s, verb: verbPush, barriers: s.barriers, step: s.step}, s.clipper.deepest()
	for _, key := range s.clipper.keys {
		for count := key.backlog(); count < depth && key.settings.Clips(); count++ {
			skips.accesses = append(skips.accesses, access{
				call: skips, key: key, form: key.Form, values: []tensor.Tensor{{Spec: key.Spec}}, settings: key.settings, forfeit: errSkipped,
			})
		}
	}
	if len(skips.accesses) > 0 {
		skips.start()
	}
}

// laggard returns the clipped key with the least backlog, if each key in pushed had one push more.
func (c *clipper) laggard(pushed map[*entry]bool) (laggard *entry, least int) {
	least = math.MaxInt
	for _, key := range c.keys {
		if backlog := key.backlogAfter(pushed); key.settings.Clips() && backlog < least {
			laggard, least = key, backlog
		}
	}
	return laggard, least
}

func (e *entry) backlogAfter(pushed map[*entry]bool) int {
	if pushed[e] && e.settings.Clips() {
		return e.backlog() + 1
	}
	return e.backlog()
}

func errUnpushed(verb string, key, laggard *entry) error {
	return status.Errorf(status.Argument, "%s would wait for ever, and did nothing: max_grad_norm holds key %s until this worker has pushed key %s too; "+
		"push all such keys first, in one call or in calls that do not wait, or call send_barrier to skip the rest", verb, key.name, laggard.name)
}

// Use says what a call does with its keys.
type Use struct{ Pushes, Pulls bool }

// HasClipped reports whether any key has ever had max_grad_norm. It takes no lock.
func (s *Store) HasClipped() bool { return s.clipper.inUse.Load() }

// CheckBlocking is for a caller that will wait for its next call. It refuses one that needs a later push of that caller's.
func (s *Store) CheckBlocking(use Use, keys []Key) error {
	if !s.HasClipped() {
		return nil
	}
	return s.locked(func() error {
		var entries []*entry
		pushed := map[*entry]bool{}
		for _, key := range keys {
			if known := s.keys[key]; known != nil { // The call itself refuses the others.
				entries = append(entries, known)
				pushed[known] = use.Pushes
			}
		}
		// A push needs only credit, which allows some rounds to be open.
		allowed := protocol.MaxOpenRounds
		if use.Pulls {
			allowed = 0
		}
		entries = slices.DeleteFunc(entries, func(key *entry) bool { return key.backlogAfter(pushed) <= allowed })
		if len(entries) == 0 {
			return nil
		}
		laggard, least := s.clipper.laggard(pushed)
		for _, key := range entries {
			if key.backlogAfter(pushed)-allowed > least {
				return errUnpushed("the call", key, laggard)
			}
		}
		return nil
	})
}

// checkEarlier refuses a call that waits for this worker's earlier calls, and for the rounds of a key unless that is nil,
// if they need a later push.
func (s *Store) checkEarlier(verb string, own *entry) error {
	laggard, least := s.clipper.laggard(nil)
	for _, key := range s.clipper.keys {
		lead := key.backlog() - least
		if lead <= 0 {
			continue
		}
		if key == own || lead > protocol.MaxOpenRounds || key.awaitsRound(lead) {
			return errUnpushed(verb, key, laggard)
		}
	}
	return nil
}

// awaitsRound reports whether a pull is waiting for one of the last count pushes.
func (e *entry) awaitsRound(count int) bool {
	own := e.clipped.unmeasured
	if count > len(own) {
		return false
	}
	needsIt := func(a *access) bool { return !a.void && own[len(own)-count].Before(a.bound) }
	for i := range e.channels {
		if anyAccess(&e.channels[i].pulls, 0, needsIt) {
			return true
		}
	}
	return false
}

package sim

import "slices"

// trigger is a fault that is to follow some more messages.
//
// Most messages are pushes and values, so a count alone would seldom stop within a recovery. A trigger can first let
// some kinds of message go by, and then count only the next new kind. A rare kind is then as likely as a common one.
type trigger struct {
	// near is the worker whose own fault this is, or nil for the next of the series.
	near *trainer
	// afterRefill has it wait until every partition has its copies again.
	afterRefill bool
	// kinds is how many it lets go by, or negative to count every message. The last of seen is then its aim.
	kinds    int
	seen     []messageKind
	messages int
}

// armNear is called as a worker makes a call, so most faults fall within calls.
func (f *faults) armNear(t *trainer) {
	armed := &trigger{near: t, kinds: -1, messages: f.IntN(pick(f.world, 8, 30, 100))}
	if f.replicated() && t.pid == 1 {
		armed.near = nil
		if f.oneIn(2) {
			f.aim(armed, 10)
		}
	}
	f.triggers = append(f.triggers, armed)
}

func (f *faults) aim(armed *trigger, mostKinds int) {
	armed.kinds = f.IntN(mostKinds)
	armed.messages = f.IntN(pick(f.world, 1, 1, 3, 10))
}

// armNext times the next fault of the series. Where the last one left no copy to spare, it must wait for the refill.
func (f *faults) armNext(afterRefill bool) {
	if f.series <= 0 {
		return
	}
	armed := &trigger{afterRefill: afterRefill, kinds: -1, messages: f.IntN(20)}
	if !afterRefill {
		f.aim(armed, 20)
	}
	f.triggers = append(f.triggers, armed)
}

// counts reports whether the message is the one that the trigger waits for.
func (t *trigger) counts(kind messageKind) bool {
	if len(t.seen) <= t.kinds && !slices.Contains(t.seen, kind) {
		t.seen = append(t.seen, kind)
	}
	if t.kinds < 0 || len(t.seen) > t.kinds && kind == t.seen[t.kinds] {
		t.messages--
	}
	return t.messages < 0
}

func (f *faults) countDelivery(on *path, kind messageKind) {
	for i, armed := range f.triggers {
		if armed.afterRefill && !f.copies.full || !armed.counts(kind) {
			continue
		}
		f.triggers = slices.Delete(f.triggers, i, i+1)
		if armed.near != nil {
			f.strikeNear(armed.near)
			return
		}
		phase := f.copies.phase()
		switch struck := f.strikeNext(on.from, on.to); {
		case struck:
			f.tally["fault follows "+kind.String()]++
			f.tally["fault strikes "+phase]++
			f.armNext(f.oneIn(4))
		case !armed.afterRefill:
			f.armNext(true)
		}
		return
	}
}

// strikeAtRest has a fault whose message never came strike before the last pulls, which then show what the other copies hold.
func (f *faults) strikeAtRest() bool {
	waiting := slices.IndexFunc(f.triggers, func(armed *trigger) bool { return armed.near == nil })
	if waiting < 0 || !slices.ContainsFunc(f.workers, (*trainer).lingers) {
		return false
	}
	f.triggers = slices.Delete(f.triggers, waiting, waiting+1)
	if !f.strikeNext() {
		return false
	}
	f.tally["fault strikes at rest"]++
	f.armNext(f.oneIn(4))
	return true
}

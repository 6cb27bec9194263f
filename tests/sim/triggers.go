package sim

import "slices"

// Most messages are pushes and values, so a fault that is timed by a count alone would seldom follow one of these.
var (
	// rareKinds belong to recovery, filling, draining, joining and closing.
	rareKinds = []string{
		"Resume", "Replay", "Replayed", "Ballot", "Outcome", "Certified", "Confirm", "Leave", "Reserve", "Admit", "Placed", "Fill", "Commit",
		"SetRows", "log begin", "log head", "log piece", "log end", "log filled",
		"control filled", "control remapped", "control drain", "control lost", "control replaced",
	}
	// rarestKinds are not sent at all in most jobs.
	rarestKinds = []string{"Doubt", "Poll", "Standing", "Resolution", "Deposit", "Import", "Export", "Fault", "log replay", "control accused"}
)

// trigger is a fault that is to follow some more messages.
type trigger struct {
	messages int
	// near is the worker whose own fault this is, or nil.
	near *trainer
	// An ambush counts only the kinds in aims. Any other trigger with no worker is the next of the series.
	aims []string
	// afterRefill has it wait until every partition has its copies again.
	afterRefill bool
	// skips is how many kinds of message it lets go by, or negative for none. It then counts only the next new kind, so
	// that each step of what the last fault set off is as likely as any other.
	skips int
	seen  []messageKind
}

func (t *trigger) inSeries() bool { return t.near == nil && t.aims == nil }

// armNear is called as a worker makes a call, so most faults fall within calls.
func (f *faults) armNear(t *trainer) {
	armed := &trigger{near: t, skips: -1, messages: f.IntN(pick(f.world, 8, 30, 100))}
	if f.replicated() && t.pid == 1 {
		armed.near = nil
	}
	f.triggers = append(f.triggers, armed)
	if f.size.Vacant > 0 && f.allows(growFault) && f.oneIn(2) {
		f.grow()
	}
}

func (f *faults) layAmbush(among []string, aims int) {
	armed := &trigger{skips: -1, messages: f.IntN(pick(f.world, 1, 2, 6))}
	for range aims {
		armed.aims = append(armed.aims, pick(f.world, among...))
	}
	f.triggers = append(f.triggers, armed)
}

// armNext times the next fault of the series.
func (f *faults) armNext(afterRefill bool) {
	if f.series <= 0 {
		return
	}
	armed := &trigger{afterRefill: afterRefill, skips: -1, messages: f.IntN(20)}
	if !afterRefill {
		armed.skips, armed.messages = f.IntN(20), f.IntN(pick(f.world, 1, 1, 3, 10))
	}
	f.triggers = append(f.triggers, armed)
}

// counts reports whether the message is the one that the trigger waits for.
func (t *trigger) counts(kind messageKind) bool {
	if t.aims != nil && !slices.Contains(t.aims, kind.String()) {
		return false
	}
	if len(t.seen) <= t.skips && !slices.Contains(t.seen, kind) {
		t.seen = append(t.seen, kind)
	}
	if t.skips < 0 || len(t.seen) > t.skips && kind == t.seen[t.skips] {
		t.messages--
	}
	return t.messages < 0
}

func (f *faults) countDelivery(on *path, kind messageKind) {
	if f.replicated() && f.copies.latest == nil {
		return
	}
	for i, armed := range f.triggers {
		if (!armed.afterRefill || f.copies.full) && armed.counts(kind) {
			f.triggers = slices.Delete(f.triggers, i, i+1)
			f.fire(armed, on, kind)
			return
		}
	}
}

func (f *faults) fire(armed *trigger, on *path, kind messageKind) {
	if armed.near != nil {
		f.strikeNear(armed.near)
		return
	}
	phase := f.copies.phase()
	struck := f.strikeNext(on.from, on.to)
	if struck {
		f.tally["fault follows "+kind.String()]++
		f.tally["fault strikes "+phase]++
	}
	switch {
	case !armed.inSeries():
	case struck:
		f.series--
		f.armNext(f.oneIn(4))
	case !armed.afterRefill: // there was no copy to spare
		f.armNext(true)
	}
}

// strikeAtRest has a fault whose message never came strike before the last pulls, which then show what the other copies hold.
func (f *faults) strikeAtRest() bool {
	waiting := slices.IndexFunc(f.triggers, (*trigger).inSeries)
	if waiting < 0 || !slices.ContainsFunc(f.workers, (*trainer).lingers) {
		return false
	}
	f.triggers = slices.Delete(f.triggers, waiting, waiting+1)
	if !f.strikeNext() {
		return false
	}
	f.tally["fault strikes at rest"]++
	f.series--
	f.armNext(f.oneIn(4))
	return true
}

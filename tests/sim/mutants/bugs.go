package main

// mutant puts planted in the place of right. There BUG is true while the bug is on, and RIGHT is the text that it replaced.
type mutant struct {
	bug string
	// jobs has the simulator's flags that skip seeds which could not show it.
	jobs                 string
	file, right, planted string
}

const (
	// omitted leaves out a statement.
	omitted = "if !BUG { RIGHT }"
	plain   = "-only=!replicated"
)

var mutants = []mutant{
	{"shard: a mean leaves out those who skipped the round", plain,
		"kvstore/shard/synchronous.go", "skippers+len(pushes)", "either(BUG, len(pushes), RIGHT)"},
	{"shard: a departed worker's half of a push is never freed", plain,
		"kvstore/shard/member.go", "m.arriving.release()", omitted},
	{"rounds: a later round overwrites what is being pulled", plain,
		"kvstore/shard/rounds/tracker.go", "t.reach(i), t.members[i].hold}", "t.reach(i), either(BUG, t.reach(i), t.members[i].hold)}"},
	{"rounds: a replacement reserves a step that has begun", plain,
		"kvstore/shard/rounds/membership.go", "m.latest + 1", "either(BUG, m.latest, RIGHT)"},
	{"commit: a push counts once any part has it", plain,
		"kvstore/shard/certifier.go", "slices.Min(t.pushes)", "either(BUG, slices.Max(t.pushes), RIGHT)"},
	{"commit: the first part to lose a worker speaks for all", plain,
		"kvstore/shard/certifier.go", "t.ended == len(t.pushes)", "either(BUG, t.ended > 0, RIGHT)"},
	{"key creation: a dead creator keeps its key", plain,
		"kvstore/server/directory/directory.go", "key.layout = nil", omitted},
	{"key creation: any member's first value is stored", plain,
		"kvstore/server/directory/directory.go", "|| senior < 0", "RIGHT || BUG"},
	{"tables: parts with room apply a round that another refused", plain,
		"kvstore/shard/vote.go", "ballot.Refusal == nil", "(RIGHT || BUG)"},
	{"tables: workers are not told of a refused round", plain,
		"kvstore/shard/vote.go", "return true, outcome.Refusal", "return true, either(BUG, nil, outcome.Refusal)"},
	{"async: a dead worker's incomplete push is applied", plain,
		"kvstore/shard/asynchronous.go", "if p.fate == dropped", "RIGHT && !BUG"},
	{"async: a pull may be one push too stale", plain,
		"kvstore/shard/asynchronous.go", "- a.group.Staleness", "RIGHT - either(BUG, 1, 0)"},
	{"worker: a push overtakes the worker's own pull", plain,
		"kvstore/worker/credit.go", "!(*c.pulls.At(i)).void", "RIGHT && !BUG"},
	{"worker: the end of a step overtakes an all-reduce", plain,
		"kvstore/worker/reduction.go", "r.sending = s.sending.join()", omitted},
	{"node: a worker leaves before its frames have arrived", plain,
		"core/node/customer.go", "c.contacted(slices.Concat(c.Members, c.Servers))", "either(BUG, nil, RIGHT)"},
	{"voters: a leader acts on a command before it is committed", "",
		"core/scheduler/quorum/voter.go", "case v.raft == nil:", "case v.raft == nil || BUG && c.kind == endSession:"},
	{"voters: a leader serves before it has applied its predecessor's entries", "",
		"core/scheduler/quorum/election.go", "v.office.term = status.GetTerm()", "RIGHT\nif BUG { v.office.number = 0; v.serve() }"},
	{"voters: a message is forgotten before its session has it", "",
		"core/scheduler/quorum/state.go", "c.number-of.acknowledged", "either(BUG, RIGHT+1, RIGHT)"},
	{"voters: a new leader takes a session's last message again", "",
		"core/scheduler/quorum/state.go", "Received: from.received", "Received: either(BUG, max(from.received, 1)-1, from.received)"},
	{"voters: a snapshot loses the count of sessions", "",
		"core/scheduler/quorum/voter.go", "v.state = restored", "RIGHT\nif BUG { restored.lastSession = 0 }"},
	{"voters: a leader that is cut off keeps its sessions", "",
		"core/scheduler/quorum/election.go", "v.effects = append(v.effects, Deposed{})", omitted},
	{"voters: a refused connection starts no election", "",
		"core/scheduler/quorum/election.go", "!e.refused[current]", "(RIGHT || BUG)"},
	{"voters: one host may have a majority", "",
		"core/scheduler/quorum/choose.go", "onHost[each.host] == shape.perHost", "RIGHT && !BUG"},
	{"voters: the log is never compacted", "",
		"core/scheduler/quorum/log.go", "must(l.Compact(l.mark))", omitted},
	{"scheduler: a meeting waits for a replacement that joined later", plain,
		"core/scheduler/meeting.go", "g.from[member] > earliest.Step", "RIGHT && !BUG"},
	{"scheduler: a departure does not release a barrier", plain,
		"core/scheduler/group.go", "s.passAll(id)", omitted},
}

package quorum

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/scheduler"
)

const usualSeeds = 40

var (
	seeds     = flag.Int("seeds", usualSeeds, "how many runs to simulate")
	firstSeed = flag.Uint64("first", 0, "the seed of the first run")
)

func TestSeeds(t *testing.T) {
	tally := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+uint64(*seeds); seed++ {
		if _, failure := simulate(seed, tally); failure != nil {
			t.Fatalf("seed %d fails %v", seed, failure)
		}
	}
	t.Log(tally)
	for _, what := range []string{
		"a barrier is passed", "a leader is deposed", "a leader is killed", "a leader retires", "a host is killed", "a majority is killed",
		"a log is compacted", "a message goes in parts", "a minority stops", "a process that was away is dropped", "two voters are compared",
		"a partition interrupts a change of members",
	} {
		if tally[what] == 0 && *seeds >= usualSeeds {
			t.Errorf("it never happened that %s", what)
		}
	}
}

func TestASeedRepeats(t *testing.T) {
	first, _ := simulate(1, map[string]int{})
	second, _ := simulate(1, map[string]int{})
	if first.scheduled != second.scheduled || fmt.Sprint(first.history) != fmt.Sprint(second.history) {
		t.Error("two runs of one seed differ")
	}
}

func simulate(seed uint64, tally map[string]int) (w *world, failure any) {
	w = &world{
		Rand: rand.New(rand.NewPCG(seed, 0)), tally: tally, bySession: map[ID]*process{},
		history: map[ID][][]byte{}, confirmed: map[ID]uint64{}, states: map[uint64][]byte{},
	}
	defer func() {
		failure = recover()
		if _, expected := failure.(complaint); failure != nil && !expected {
			failure = fmt.Sprintf("with a panic: %v\n%s", failure, debug.Stack())
		}
	}()
	w.form()
	w.job.started = true
	for range 1 + w.IntN(5) {
		w.wait(w.IntN(electionTime))
		w.require(w.runUntil(peerTimeout, w.settled), "the voters do not stay settled")
		faults := []func(){w.killOne, w.killOne, w.killHost, w.retireSome, w.freeze, w.partition, w.partition}
		faults[w.IntN(len(faults))]()
		w.heal()
	}
	switch w.IntN(5) {
	case 0:
		w.killMajority()
	case 1, 2:
		w.storm()
	default:
		w.finish()
	}
	return w, nil
}

func (w *world) form() {
	w.slowest = []int{1, 10, 80}[w.IntN(3)]
	w.loss = []int{0, 0, 10}[w.IntN(3)]
	w.job = job{
		size:  scheduler.Size{Workers: 3 + w.IntN(4), Replicas: 2},
		hosts: []int{1, 3, 3, 7}[w.IntN(4)], dedicated: w.IntN(2) == 0, segmentBytes: 2 << 10 << w.IntN(5),
	}
	embedder := 0
	if w.job.dedicated {
		embedder = standbyNode
		w.job.size.Servers = 2 + w.IntN(2)
	}
	founder := w.start(embedder)
	founder.voter = NewFounder(scheduler.NewScheduler(w.job.size, embedder), w.job.segmentBytes)
	founder.open(founder)
	founder.opened(1)
	founder.voter.Seat(1, founder.address())
	founder.perform()
	for node := embedder + 1; node < w.job.size.Workers+w.job.size.Servers; node++ {
		w.start(node)
	}
	w.heal()
	// A job survives the loss of a worker only once it is known to be elastic.
	w.require(w.runUntil(peerTimeout, func() bool { return founder.voter.Scheduler().Formed() && w.everyWorkerIsAnswered() }), "the job does not start")
}

func (w *world) everyWorkerIsAnswered() bool {
	return !slices.ContainsFunc(w.processes, func(p *process) bool { return !p.dead && p.isWorker() && p.answered == 0 })
}

// settled reports whether a leader has noticed every death, and has exactly the voters that it wants.
func (w *world) settled() bool {
	leader := w.leader()
	if leader == nil || !leader.voter.office.settled || !leader.voter.office.reviewed || leader.voter.office.changing {
		return false
	}
	return !slices.ContainsFunc(w.processes, func(p *process) bool {
		if p.dead {
			return leader.served[p.id] != nil
		}
		_, member := leader.voter.Membership().Find(p.id)
		behind := member && (p.voter.Membership().Version != leader.voter.Membership().Version || !leader.voter.caughtUpOrSelf(p.id))
		return !p.joined || p.retiring || p.silent > 2 || leader.served[p.id] == nil || behind
	})
}

func (v *Voter) caughtUpOrSelf(id ID) bool { return id == v.self || v.election.silence[id] < 4 }

// heal replaces the dead, and checks that the voters are then as many and as well spread as they can be.
func (w *world) heal() {
	const patience = 3 * peerTimeout
	w.require(w.runUntil(patience, w.settled), "the voters do not settle")
	for node := standbyNode; node < w.job.size.Workers; node++ {
		vacant := !slices.ContainsFunc(w.living(), func(p *process) bool { return p.node == node })
		if vacant && (node != standbyNode || w.job.dedicated) {
			w.start(node)
		}
	}
	w.require(w.runUntil(patience, w.settled), "the voters do not settle after replacements")
	w.require(w.runUntil(patience, func() bool { return w.settled() && w.everyWorkerIsAnswered() }), "a replacement is not answered")
	living, members := w.living(), w.leader().voter.Membership().Members
	hosts, onHost := map[int]bool{}, map[int]int{}
	for _, p := range living {
		p.suspect = false
		hosts[p.host] = true
	}
	for _, member := range members {
		onHost[w.bySession[member.ID].host]++
	}
	w.require(len(members) == 3 || len(members) == 5 || len(members) == 1 && len(living) < 3, "%d processes have %d voters", len(living), len(members))
	most := slices.Max(slices.Collect(maps.Values(onHost)))
	w.require(len(hosts) < 3 || 2*most < len(members), "one host has %d of the %d voters", most, len(members))
}

// victim is the leader half the time.
func (w *world) victim() *process {
	if living := w.living(); w.IntN(2) == 0 {
		return living[w.IntN(len(living))]
	}
	return w.leader()
}

func (w *world) killOne() {
	victim := w.victim()
	led := victim == w.leader()
	victim.exit()
	if !led {
		return
	}
	w.tally["a leader is killed"]++
	// A refused connection must start the election, and not a time-out.
	limit := electionTime * 4 / 5
	if w.loss > 0 || w.slowest > tick {
		limit = peerTimeout
	}
	w.require(w.runUntil(limit, func() bool { return w.leader() != nil }), "there is no leader %d ms after a kill", limit)
}

func (w *world) killHost() {
	host, hosts := w.victim().host, map[int]bool{}
	for _, p := range w.living() {
		hosts[p.host] = true
	}
	if len(hosts) < 3 {
		return
	}
	w.tally["a host is killed"]++
	for _, p := range w.living() {
		if p.host == host {
			p.exit()
		}
	}
}

// retireSome may take a majority of the voters, all at once.
func (w *world) retireSome() {
	for _, p := range w.living() {
		if p.node < w.job.size.Workers && p.node != 1 && w.IntN(3) > 0 {
			if p.voter != nil && p.voter.Serving() {
				w.tally["a leader retires"]++
			}
			p.retire()
		}
	}
}

func (w *world) outage() int { return w.IntN([]int{2 * electionTime, 2 * peerTimeout}[w.IntN(2)]) }

func (w *world) freeze() {
	victim, duration := w.victim(), w.outage()
	victim.frozenUntil = w.now + duration
	victim.everFrozen = true
	victim.suspect = duration > peerTimeout/2
	w.wait(duration + 2*electionTime)
}

// partition cuts off a minority of the voters, with any of the other processes. A worker stays with the majority.
func (w *world) partition() {
	members, duration := w.leader().voter.Membership(), w.outage()
	room := len(members.Members) / 2
	victim, living := w.victim(), w.living()
	for _, p := range append([]*process{victim}, living...) {
		_, votes := members.Find(p.id)
		if p.side || p.node == 1 || votes && room == 0 || p != victim && w.IntN(2) == 0 {
			continue
		}
		if votes {
			room--
		}
		p.side = true
		p.suspect = duration > peerTimeout/2
	}
	w.cut = true
	w.split()
	w.wait(duration)
	cutOff := slices.DeleteFunc(w.living(), func(p *process) bool { return !p.side })
	w.require(!w.advanced[true], "the minority %v of %+v makes progress", cutOff, members)
	w.require(w.advanced[false] || duration < 4*electionTime, "a majority makes no progress")
	w.cut = false
	w.advanced = nil
	for _, p := range w.processes {
		p.side = false
	}
	w.wait(2 * electionTime)
}

func (w *world) killMajority() {
	w.tally["a majority is killed"]++
	w.wait(electionTime)
	w.require(w.runUntil(peerTimeout, w.settled), "the voters do not stay settled")
	w.job.stopped = true
	members := w.leader().voter.Membership().Members
	for _, i := range w.Perm(len(members))[:len(members)/2+1] {
		w.bySession[members[i].ID].exit()
	}
	w.split()
	w.require(w.runUntil(2*peerTimeout, func() bool { return len(w.living()) == 0 }), "a minority does not stop")
	w.require(len(w.advanced) == 0, "the survivors of a majority make progress")
}

// storm cuts the job anywhere in the middle of elections and changes of members. It may well not survive that, but
// its history must stay one.
func (w *world) storm() {
	w.job.stopped = true
	for range 4 {
		living := w.living()
		if len(living) == 0 {
			return
		}
		victim := living[w.IntN(len(living))]
		if leader := w.leader(); leader != nil && w.IntN(2) == 0 {
			victim = leader
		}
		if w.IntN(2) == 0 || victim.id == 0 {
			victim.exit()
		} else {
			victim.retire()
		}
		w.wait(w.IntN(2*tick + 10*w.slowest))
		for _, p := range w.living() {
			p.suspect = true
			p.side = w.IntN(2) == 0
		}
		if leader := w.leader(); leader != nil && leader.voter.Unsettled()+len(leader.voter.office.awaited) > 0 {
			w.tally["a partition interrupts a change of members"]++
		}
		w.cut = true
		w.split()
		w.wait(w.IntN(3 * electionTime))
		w.cut = false
		w.advanced = nil
		w.wait(w.IntN(2 * electionTime))
	}
}

// finish has every process leave as soon as it is released.
func (w *world) finish() {
	w.job.finishing = true
	living := w.living()
	w.require(w.runUntil(2*peerTimeout, func() bool { return len(w.living()) == 0 }), "the job does not end")
	for _, p := range living {
		w.require(p.released, "%v was never released", p)
		w.require(p.answered == p.asked, "%v has %d answers to %d questions", p, p.answered, p.asked)
	}
}

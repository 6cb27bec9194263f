package sim

import "github.com/gradwire/gradwire/core/cluster"

const groupID = 1

// job is the shape of a run, and the program that all its workers follow.
type job struct {
	size    cluster.Size
	elastic bool
	keys    []key
	steps   []step
}

type key struct {
	chunks []int // by server, and 0 where it has no part
	// whole is for a key that is pushed by rows, a round at once.
	whole bool
}

// step is the calls before a send_barrier. The last step has none, and ends the job.
type step struct {
	calls []call
	// sparse lets a worker skip pushes. Such a step waits for nothing after its first push, or it would deadlock.
	sparse bool
}

type verb int

const (
	push verb = iota
	pushPull
	pull
	waitAll
	meet
	barrier
	// errand is a barrier, then a meeting of those who were at it, as in a save.
	errand
)

type call struct {
	verb verb
	key  int
}

func (w *world) planJob() {
	w.size, w.elastic = cluster.Size{Workers: w.between(2, 4), Servers: w.between(1, 3)}, !w.oneIn(4)
	for range w.between(1, 3) {
		k := key{chunks: make([]int, w.size.Servers), whole: w.oneIn(4)}
		for range w.between(1, 8) {
			k.chunks[w.IntN(w.size.Servers)]++
		}
		w.keys = append(w.keys, k)
	}
	hasty := w.oneIn(3) // its workers seldom wait, and so drift steps apart
	for range w.between(3, 12) {
		s := step{sparse: w.oneIn(3)}
		if !hasty || w.oneIn(4) {
			s.calls = append(s.calls, call{verb: waitAll + verb(w.IntN(4)), key: w.IntN(2)})
		}
		last := errand
		if s.sparse || hasty {
			last = pull
		}
		for range w.between(1, 4) {
			s.calls = append(s.calls, call{verb(w.IntN(int(last) + 1)), w.IntN(len(w.keys))})
		}
		w.steps = append(w.steps, s)
	}
	final := step{calls: []call{{verb: barrier}}}
	for key := range w.keys {
		final.calls = append(final.calls, call{pull, key})
	}
	w.steps = append(w.steps, final)
	w.log("%v, elastic %v, %d steps, keys %+v", w.size, w.elastic, len(w.steps), w.keys)
}

func (j *job) charter() *cluster.Charter {
	charter := &cluster.Charter{Label: "store 0", Elastic: j.elastic}
	for node := range j.size.Workers + j.size.Servers {
		if node < j.size.Workers {
			charter.Members = append(charter.Members, node)
		} else {
			charter.Servers = append(charter.Servers, node)
		}
	}
	return charter
}

package sim

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// Every key is a matrix of this many columns. Each write to a key owns one column, and is zero in the others, so any
// row that is read tells which writes it holds. The limits below keep a key's writes within that number.
const (
	columns      = 64
	mostSteps    = 4
	mostPushes   = 2 // of one key, by one worker, in one step
	mostRestarts = 3
)

// job is what a seed chooses before anything runs.
type job struct {
	size                          scheduler.Size
	elastic, async, deterministic bool
	staleness                     int
	keys                          []*key
	steps                         [][]call
}

type keyKind string

const (
	denseKey  keyKind = "dense"
	sparseKey keyKind = "row-sparse"
	tableKey  keyKind = "table"
	// reduction stands for the all-reduces of one name. To the model they are pushpulls with no optimizer.
	reduction keyKind = "all-reduce"
)

// key is a key's plan, and the record of its use.
type key struct {
	*world
	number int
	kind   keyKind
	// height is its rows, unless it is a table. ids are the rows that calls by rows choose from.
	height int
	ids    []int64
	// born is the step in which it is initialized.
	born       int
	maxRows    int64
	compressed bool // to float16, which is exact here
	// optimizer has the settings of SGD, or is nil.
	optimizer map[string]float64

	writes []*write // by column
	reads  []*read
}

func (k *key) String() string { return fmt.Sprintf("%s key %d", k.kind, k.number) }

type verb string

const (
	initialize  verb = "init"
	push        verb = "push"
	pull        verb = "pull"
	pushPull    verb = "pushpull"
	barrier     verb = "barrier"
	sendBarrier verb = "send_barrier"
	join        verb = "join"
	linger      verb = "linger" // until nothing else can happen
	leave       verb = "close"
)

// call is a line of the program that every worker runs.
type call struct {
	verb verb
	key  *key
	// optional lets each worker choose whether to make it.
	optional bool
	// whole makes a pull read every row that may have been written.
	whole bool
}

func (w *world) planJob() {
	w.size = scheduler.Size{Workers: w.between(2, 4), Servers: w.IntN(4)}
	w.elastic = w.size.Servers > 0 && !w.oneIn(5)
	w.async = w.oneIn(3)
	w.deterministic = !w.async && w.oneIn(3)
	w.staleness = config.Unset
	if w.async && w.oneIn(2) {
		w.staleness = w.IntN(2)
	}
	// Small keys must be cut, and fill windows, as large ones do.
	placement.MinPartBytes = pick(w, 16<<10, 16<<10, 256<<10)
	worker.ServerShareBytes = pick(w, 64<<10, 256<<10, 64<<20)
	w.restarts = w.IntN(mostRestarts + 1)
	w.steps = make([][]call, w.between(2, mostSteps))
	keys := w.between(1, 3)
	if w.elastic && w.staleness != config.Unset {
		keys = 1 // a replacement begins its program at the top, so it could wait on one key for a worker that waits on another
	}
	w.log("%v, elastic %v, async %v, staleness %d, deterministic %v", w.size, w.elastic, w.async, w.staleness, w.deterministic)
	for number := range keys {
		w.keys = append(w.keys, w.planKey(number))
	}
	for step := range w.steps {
		w.steps[step] = w.planStep(step)
	}
}

func (w *world) planKey(number int) *key {
	k := &key{world: w, number: number, kind: pick(w, denseKey, denseKey, sparseKey, tableKey), height: pick(w, 1, 70, 130, 130, 260, 512)}
	if w.async {
		k.height = pick(w, 1, 1, 70, 1030) // such a store cuts only a key that is larger than a frame
	}
	if number > 0 && !w.async && w.oneIn(4) {
		k.kind = reduction
		w.log("%v: %d rows", k, k.height)
		return k
	}
	// The others' barriers wait for an asynchronous replacement, so it must not wait for their init.
	if number > 0 && (!w.elastic || !w.async) && w.oneIn(2) {
		k.born = w.IntN(len(w.steps))
	}
	for i := 0; i < 12 && k.kind != denseKey; i++ {
		id := w.Int64N(int64(k.height))
		if k.kind == tableKey {
			id = int64(w.Uint64())
		}
		k.ids = append(k.ids, id)
	}
	slices.Sort(k.ids)
	k.ids = slices.Compact(k.ids)
	if k.kind == tableKey && w.oneIn(2) {
		k.maxRows = int64(w.between(4, 24))
	}
	k.compressed = k.kind == denseKey && w.oneIn(4)
	if !w.oneIn(4) {
		k.optimizer = map[string]float64{"lr": 1, "maximize": 1}
	}
	if k.optimizer != nil && !w.async {
		k.optimizer["average"] = pick(w, 0.0, 1, 1)
		k.optimizer["momentum"] = pick(w, 0, 0, 0.5)
	}
	w.log("%v: %d rows, born in step %d, max_rows %d, compressed %v, optimizer %v", k, k.height, k.born, k.maxRows, k.compressed, k.optimizer)
	return k
}

// planStep lets workers skip pushes only where nobody waits for them before the step ends.
func (w *world) planStep(step int) (calls []call) {
	bounded := w.staleness != config.Unset
	ragged := !bounded && w.oneIn(3)
	var pushes []call
	for _, k := range w.keys {
		if k.kind == reduction {
			if !ragged {
				pushes = append(pushes, slices.Repeat([]call{{verb: pushPull, key: k}}, w.IntN(mostPushes+1))...)
			}
			continue
		}
		if k.born == step {
			calls = append(calls, call{verb: initialize, key: k})
		}
		if k.born > step {
			continue
		}
		calls = append(calls, call{verb: pull, key: k, optional: true})
		for range w.IntN(mostPushes + 1) {
			switch {
			case ragged:
				pushes = append(pushes, call{verb: push, key: k, optional: true})
			case k.kind == denseKey && w.oneIn(2):
				pushes = append(pushes, call{verb: pushPull, key: k})
			default:
				pushes = append(pushes, call{verb: push, key: k}, call{verb: pull, key: k, optional: true})
			}
		}
	}
	if !ragged && (!w.elastic || !bounded) && w.oneIn(3) {
		pushes = slices.Insert(pushes, w.IntN(len(pushes)+1), call{verb: barrier})
	}
	return append(append(calls, pushes...), call{verb: sendBarrier})
}

func (w *world) startJob() {
	w.scheduler = &schedulerService{}
	host := config.Unset
	if w.size.Servers == 0 {
		host = 0
	} else {
		w.scheduler.process = w.newProcess(config.Scheduler, config.Unset)
	}
	w.scheduler.logic = scheduler.NewScheduler(w.size, host)
	for rank := range w.size.Workers {
		w.startWorker(rank)
	}
	if host == 0 {
		w.scheduler.process = w.workers[0].process
	}
	for rank := range w.size.Servers {
		w.startServer(rank)
	}
}

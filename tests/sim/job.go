package sim

import (
	"fmt"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/replica"
	"github.com/gradwire/gradwire/kvstore/snapshot"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// Every key is a matrix of this many columns. Each write to a key owns one column, and is zero in the others, so any
// row that is read tells which writes it holds. The limits below keep a key's writes within that number.
const (
	columns      = 64
	mostRanks    = 4
	mostSteps    = 4
	mostPushes   = 2 // of one key, by one worker, in one step
	mostRestarts = 3 // and newcomers
)

// job is what a seed chooses before anything runs.
type job struct {
	size                          scheduler.Size
	replicas                      int  // whether size names them or leaves them to the default
	voted                         bool // its scheduler is replicated too
	hosts, mostLoops              int
	elastic, async, deterministic bool
	staleness                     int
	// scale divides the sizes of keys, and the product's sizes with them, so that most seeds move few bytes.
	scale, linkWindowBytes int
	saves, publishes       bool
	keys                   []*key
	steps                  [][]call
}

func (j *job) replicated() bool { return j.replicas > 1 }

func (j *job) firstWorkers() int { return j.size.Workers - j.size.Vacant }

type verb string

const (
	initialize  verb = "init"
	push        verb = "push"
	pull        verb = "pull"
	pushPull    verb = "pushpull"
	setRows     verb = "set_rows"
	deleteRows  verb = "delete_rows"
	barrier     verb = "barrier"
	sendBarrier verb = "send_barrier"
	save        verb = "save"
	load        verb = "load"
	publish     verb = "publish"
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
	if w.seed%3 == 0 {
		w.planPlainNodes()
	} else {
		w.planReplicatedNodes()
	}
	w.async = w.oneIn(3)
	w.deterministic = !w.async && w.oneIn(2)
	w.staleness = config.Unset
	if w.async && w.oneIn(2) {
		w.staleness = w.IntN(2)
	}
	w.planSizes()
	w.steps = make([][]call, w.between(2, mostSteps))
	keys := w.between(1, 3)
	if w.elastic && w.staleness != config.Unset {
		keys = 1 // a replacement begins its program at the top, so it could wait on one key for a worker that waits on another
	}
	for number := range keys {
		w.keys = append(w.keys, w.planKey(number))
	}
	// A refusal would end a save before it began.
	w.saves = !w.async && w.oneIn(20) && !slices.ContainsFunc(w.keys, (*key).mayRefuse)
	w.publishes = w.seed%10 == 1
	for step := range w.steps {
		w.steps[step] = w.planStep(step)
	}
	if w.transcript != nil {
		w.log("%+v, %d copies, %d hosts, staleness %d, scale %d: %s", w.size, w.replicas, w.hosts, w.staleness, w.scale, strings.Join(w.traits(), " "))
	}
}

func (w *world) planPlainNodes() {
	w.size = scheduler.Size{Workers: w.between(2, mostRanks), Servers: w.IntN(4), Replicas: 1}
	w.elastic = w.size.Servers > 0 && !w.oneIn(5)
	w.replicas, w.hosts, w.mostLoops = 1, 1, 3
}

func (w *world) planReplicatedNodes() {
	w.replicas = pick(w, 2, 2, 3)
	w.size = scheduler.Size{Workers: pick(w, 2, 2, 3, 3, 4), Servers: w.replicas + pick(w, 0, 1, 1, 2), Replicas: w.replicas}
	w.elastic = w.oneIn(2)
	if w.oneIn(5) {
		w.size.Workers, w.size.Servers = w.between(3, mostRanks), 0
		w.elastic = !w.oneIn(6)
	}
	if w.elastic && w.size.Workers < mostRanks && w.oneIn(3) {
		w.size.Vacant = w.between(1, mostRanks-w.size.Workers)
		w.size.Workers += w.size.Vacant
	}
	if w.elastic && w.replicas == scheduler.ElasticReplicas && w.oneIn(2) {
		w.size.Replicas = 0
	}
	w.voted = w.oneIn(10)
	w.hosts = pick(w, 1, 2, 3, 4)
	w.mostLoops = pick(w, 1, 1, 2, 3)
}

// planSizes has small keys be cut, and fill windows, as large ones do.
func (w *world) planSizes() {
	w.scale = 16
	if w.oneIn(32) {
		w.scale = 1
	}
	scheduler.MinPartitions = 8
	if w.replicated() && !w.oneIn(16) {
		scheduler.MinPartitions = pick(w, 1, 2, 2, 3) // each has a log, whose greetings would be most of a seed's frames
	}
	placement.MinChunkElements = 4096 / w.scale
	placement.MaxChunkBytes = wire.MaxPayloadBytes / w.scale
	placement.MinPartBytes = pick(w, 16<<10, 16<<10, 256<<10) / w.scale
	replica.DefaultLimits = replica.Limits{BacklogBytes: pick(w, 32<<10, 128<<20) / w.scale, CopiedBytes: pick(w, 16<<10, 64<<20) / w.scale, MinWindowBytes: 1}
	w.linkWindowBytes = pick(w, 32<<10, 2*wire.MaxPayloadBytes) / w.scale
	worker.ServerShareBytes = pick(w, 64<<10, 256<<10, 64<<20) / w.scale
	snapshot.ReadBytes = 32 << 10 / w.scale
	snapshot.DirectBytes = 16 << 10 / w.scale
	protocol.RowFrameBytes = pick(w, 16, 600, 64<<10) // two ids, two rows, or all
	pieces.DataBytes = 16 << 10 / w.scale
}

// planStep lets workers skip pushes only where nobody waits for them before the step ends.
func (w *world) planStep(step int) (calls []call) {
	bounded := w.staleness != config.Unset
	ragged := !bounded && w.oneIn(3)
	if w.saves && step == len(w.steps)/2-1 {
		calls = append(calls, call{verb: save}) // for the next to build on
	}
	if w.saves && step == len(w.steps)/2 {
		calls = append(calls, call{verb: save})
		if !w.elastic { // where the same worker leads both
			calls = append(calls, call{verb: load})
		}
	}
	if w.publishes {
		calls = append(calls, call{verb: publish, optional: true})
	}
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
		if k.born <= step {
			calls = append(calls, k.planVisit()...)
			pushes = append(pushes, k.planPushes(ragged)...)
		}
	}
	if !ragged && (!w.elastic || !bounded) && w.oneIn(3) {
		pushes = slices.Insert(pushes, w.IntN(len(pushes)+1), call{verb: barrier})
	}
	return append(append(calls, pushes...), call{verb: sendBarrier})
}

// planVisit has the calls that a worker may make between its pushes.
func (k *key) planVisit() (calls []call) {
	if k.kind == ownedKey {
		calls = append(calls, call{verb: pick(k.world, setRows, setRows, deleteRows), key: k, optional: true})
	}
	return append(calls, call{verb: pull, key: k, optional: true})
}

func (k *key) planPushes(ragged bool) (calls []call) {
	for range k.IntN(mostPushes + 1) {
		switch {
		case ragged:
			calls = append(calls, call{verb: push, key: k, optional: true})
		case k.kind == denseKey && k.oneIn(2):
			calls = append(calls, call{verb: pushPull, key: k})
		default:
			calls = append(append(calls, call{verb: push, key: k}), k.planVisit()...)
		}
	}
	return calls
}

// traits are the words by which Options.Only chooses jobs.
func (j *job) traits() (traits []string) {
	add := func(trait string, has bool) {
		if has && !slices.Contains(traits, trait) {
			traits = append(traits, trait)
		}
	}
	add("replicated", j.replicated())
	add(fmt.Sprintf("copies%d", j.replicas), j.replicated())
	add("voters", j.voted)
	add("embedded", j.size.Servers == 0)
	add("elastic", j.elastic)
	add("grows", j.size.Vacant > 0)
	add("async", j.async)
	add("stale", j.staleness != config.Unset)
	add("deterministic", j.deterministic)
	add("loops", j.mostLoops > 1)
	add("saves", j.saves)
	add("publishes", j.publishes)
	add("onekey", len(j.keys) == 1)
	for _, k := range j.keys {
		add(string(k.kind), true)
		add("codec", k.codec != nil)
		add("opaque", k.opaque)
		add("refuses", k.mayRefuse())
	}
	return traits
}

func (j *job) hasTraits(wanted []string) bool {
	return !slices.ContainsFunc(wanted, func(trait string) bool {
		trait, negated := strings.CutPrefix(trait, "!")
		return slices.Contains(j.traits(), trait) == negated
	})
}

func (w *world) startJob() {
	w.faults.plan()
	if w.publishes && w.replicated() {
		w.faults.layAmbush(publishingKinds, 2)
	}
	for rank := range w.firstWorkers() {
		w.startWorker(rank)
	}
	for rank := range w.size.Servers {
		w.startServer(rank, false)
	}
	host, settings := w.workers[0].process, w.workers[0].node.Config
	// A replicated job may go on without the node that began its scheduler, so one that stands in for voters runs apart.
	if settings.SchedulerNode() == config.Unset || w.replicated() && !w.voted {
		host = w.newProcess(config.Scheduler, config.Unset)
	}
	logic := scheduler.NewScheduler(w.size, settings.SchedulerNode())
	if w.voted {
		w.control = newVoters(host, logic)
	} else {
		w.control = &singleScheduler{process: host, machine: logic, newsPause: pick(w, peerTimeout/400, peerTimeout/20)}
	}
}

// group is the ID of the job's one store.
func (w *world) group() uint64 { return w.workers[0].store.Group }

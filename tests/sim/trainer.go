package sim

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// mostRefusals is more than a worker has calls. Past it, the store is refusing everything.
const mostRefusals = 100

// trainer is a worker's program. It uses the store only as a user could, and writes down what it did and saw.
type trainer struct {
	*process
	store   *worker.Store
	program []call
	// faultAfter is how many more calls it makes before it arms a fault.
	faultAfter int
	pending    int // calls
	blocked    bool

	replacement, joined bool
	// It is a member from step from, and has ended the steps before step. An asynchronous store stays in step 0.
	from, step int
	turns      map[*key]int // its pushes in this step
	barriers   []int        // the step of each that it has reached
	writes     []*write
	refusals   int // by full tables
	created    map[*key]bool
	owned      map[*key][ownedRows]float32
	pulls      int
	results    []result

	idle        bool // it lingers
	wokenAt     int  // the event at which it stopped lingering, or 0
	leaving     bool
	closedEarly bool
	leftAt      int // the event at which it began to close
	failure     error
	closed      bool // without a failure
}

func (w *world) startWorker(rank int) {
	t := &trainer{process: w.newProcess(config.Worker, rank), faultAfter: -1, leftAt: math.MaxInt,
		turns: map[*key]int{}, created: map[*key]bool{}, owned: map[*key][ownedRows]float32{}}
	t.replacement = len(w.workers) >= w.firstWorkers()
	w.workers = append(w.workers, t)
	options := worker.Options{Type: worker.DistSync, Arguments: t.arguments(rank), Getenv: t.getenv, CustomerID: config.Unset,
		Deterministic: w.deterministic, Staleness: w.staleness}
	if w.async {
		options.Type = worker.DistAsync
	}
	if w.elastic {
		options.Elastic = 1
	}
	if t.replacement {
		t.program = []call{{verb: initialize, key: w.keys[0]}, {verb: pull, key: w.keys[0], optional: true}, {verb: join}}
	} else {
		t.train(0)
	}
	if w.faults.picksOn(t) {
		t.faultAfter = w.IntN(len(t.program) + 2)
	}
	var err error
	t.store, err = worker.Open(t.nodes(), options)
	if err != nil {
		panic(err)
	}
	t.await(call{verb: "open"}, &t.store.Opened, true, func() {})
}

// train plans the rest of a member's life.
func (t *trainer) train(from int) {
	t.joined = true
	t.from, t.step = from, from
	for _, k := range t.keys {
		if k.born < from && k.kind != reduction {
			t.program = append(t.program, call{verb: initialize, key: k})
		}
	}
	t.program = append(t.program, slices.Concat(t.steps[min(from, len(t.steps)):]...)...)
	if t.replacement && t.async { // it cannot know how many barriers the others have passed
		t.program = slices.DeleteFunc(t.program, func(c call) bool { return c.verb == barrier })
	}
	// A member that skips a round and then leaves may count in its mean or not, so a twin could differ.
	if t.deterministic && t.replicated() || !t.oneIn(4) {
		t.program = append(t.program, call{verb: linger})
	}
	for _, k := range t.keys {
		if k.kind != reduction {
			t.program = append(t.program, call{verb: pull, key: k, whole: true})
		}
	}
	t.program = append(t.program, call{verb: leave})
}

func (t *trainer) lingers() bool { return t.idle && !t.leaving && !t.exited && !t.frozen }

// wakeIdleWorker is called when nothing else can happen.
func (w *world) wakeIdleWorker() bool {
	for _, t := range w.workers {
		if t.lingers() {
			t.idle = false
			t.wokenAt = w.events
			t.After(0, t.proceed)
			return true
		}
	}
	return false
}

func (t *trainer) proceed() {
	for !t.blocked && !t.idle && !t.leaving {
		c := t.program[0]
		t.program = t.program[1:]
		if t.faultAfter == 0 {
			t.faults.armNear(t)
		}
		t.faultAfter--
		if !c.optional || t.choices.IntN(2) == 0 {
			if t.transcript != nil {
				t.log("%v calls %s %v in step %d", t, c.verb, c.key, t.step)
			}
			t.make(c)
		} else if c.verb == push {
			t.tally["push is skipped"]++
		}
	}
}

func (t *trainer) make(c call) {
	switch c.verb {
	case initialize:
		t.initialize(c)
	case push, pull, pushPull, setRows, deleteRows:
		if c.key.kind == ownedKey {
			t.useOwnRows(c)
		} else {
			t.transfer(c)
		}
	case publish:
		t.publish(c)
	case save, load:
		t.checkpoint(c)
	case barrier, sendBarrier:
		t.synchronize(c)
	case join:
		task, err := t.store.Join()
		t.begin(c, task, err, true, func() {
			view, _ := t.store.Membership()
			t.note(t, "replacement joins")
			if t.id >= t.firstWorkers() {
				t.tally["job grows by a worker"]++
			}
			t.train(int(view.Step))
		})
	case linger:
		t.idle = true
	case leave:
		t.leave()
	}
}

// begin takes what a call has returned, and calls succeeded if the call does. The program waits for a blocking call.
func (t *trainer) begin(c call, work node.Waitable, refusal error, blocking bool, succeeded func()) {
	if refusal != nil {
		t.failed(c, refusal)
		return
	}
	t.await(c, work, blocking, succeeded)
}

func (t *trainer) await(c call, work node.Waitable, blocking bool, succeeded func()) {
	t.blocked = t.blocked || blocking
	t.pending++
	work.Watch(func() {
		t.After(t.upTo(time.Millisecond), func() {
			t.pending--
			t.blocked = t.blocked && !blocking
			t.checkReplayBytes()
			if t.transcript != nil {
				t.log("%v: %s %v returns %v", t, c.verb, c.key, work.Result())
			}
			if err := work.Result(); err != nil {
				t.failed(c, err)
			} else {
				succeeded()
			}
			t.proceed()
		})
	})
}

func (t *trainer) failed(c call, err error) {
	switch code := status.CodeOf(err); {
	case code == status.Resource && strings.Contains(err.Error(), "max_rows") && t.refusals < mostRefusals:
		t.note(t, "full table refuses a push")
		t.refusals++
		if c.whole && !t.leaving {
			t.program = slices.Insert(t.program, 0, c)
			t.pulls-- // The twin may hear of the refusal from another call, and must number its pulls alike.
		}
	case t.leaving && (code == status.Cancelled || code == status.Argument && strings.HasSuffix(err.Error(), "is closed")):
	case t.failure == nil:
		t.failure = err
		t.checkFailure(c, err)
		t.leave()
	}
}

func (t *trainer) leave() {
	if t.leaving {
		return
	}
	t.leaving = true
	t.leftAt = t.events
	t.await(call{verb: leave}, t.store.Close(), true, func() {
		t.closed = t.failure == nil
		t.confirm(t.writes)
		for _, w := range t.writes {
			w.handedOver = !t.mayBeDropped() && t.closed
		}
	})
}

// confirm records that the servers must have these writes. A worker that is being dropped can be promised nothing.
func (t *trainer) confirm(writes []*write) {
	for _, w := range writes {
		w.confirmed = w.confirmed || !t.mayBeDropped() && t.failure == nil
	}
}

func (t *trainer) synchronize(c call) {
	earlier, begin := t.writes, t.store.Barrier
	if c.verb == sendBarrier {
		begin = t.store.SendBarrier
	}
	if c.verb == sendBarrier && !t.async {
		t.step++
		clear(t.turns)
	}
	request, err := begin()
	if c.verb == barrier {
		t.barriers = append(t.barriers, t.step)
	}
	t.begin(c, request, err, true, func() {
		t.confirm(earlier)
		if c.verb == barrier {
			t.checkBarrier()
		}
	})
}

// checkpoint saves, or loads what was just saved, which must change nothing. Only the leader opens the folder. Each
// worker names its own, since one that is frozen would keep a shared folder locked.
func (t *trainer) checkpoint(c call) {
	if t.folder == "" {
		var err error
		if t.folder, err = os.MkdirTemp("", "sim"); err != nil {
			panic(err)
		}
	}
	begin := t.store.SaveIncremental
	if c.verb == load {
		begin = t.store.Load
	}
	epoch := t.copies.epoch()
	task, err := begin(filepath.Join(t.folder, strconv.Itoa(t.pid)))
	t.begin(c, task, err, true, func() {
		if t.copies.epoch() > epoch {
			t.tally["save or load outlives an epoch"]++
		}
	})
}

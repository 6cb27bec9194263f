package sim

import (
	"math"
	"slices"
	"strings"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/storage/table"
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

	idle        bool // it lingers
	wokenAt     int  // the event at which it stopped lingering, or 0
	leaving     bool
	closedEarly bool
	leftAt      int // the event at which it began to close
	failure     error
	closed      bool // without a failure
}

func (w *world) startWorker(rank int) {
	t := &trainer{process: w.newProcess(config.Worker, rank), turns: map[*key]int{}, faultAfter: -1, leftAt: math.MaxInt}
	t.replacement = len(w.workers) >= w.size.Workers
	w.workers = append(w.workers, t)
	options := worker.Options{Type: worker.DistSync, Arguments: t.arguments(rank), Getenv: noEnvironment, CustomerID: config.Unset,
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
	if w.oneIn(w.size.Workers) || w.elastic && w.oneIn(6) {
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
	if !t.oneIn(4) {
		t.program = append(t.program, call{verb: linger})
	}
	for _, k := range t.keys {
		if k.kind != reduction {
			t.program = append(t.program, call{verb: pull, key: k, whole: true})
		}
	}
	t.program = append(t.program, call{verb: leave})
}

// wakeIdleWorker is called when nothing else can happen.
func (w *world) wakeIdleWorker() bool {
	for _, t := range w.workers {
		if t.idle && !t.leaving && !t.exited && !t.frozen {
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
			t.triggers = append(t.triggers, trigger{t.IntN(pick(t.world, 8, 30, 100)), t})
		}
		t.faultAfter--
		if !c.optional || t.oneIn(2) {
			t.log("%v calls %s %v in step %d", t, c.verb, c.key, t.step)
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
	case push, pull, pushPull:
		t.transfer(c)
	case barrier, sendBarrier:
		t.synchronize(c)
	case join:
		task, err := t.store.Join()
		t.begin(c, task, err, true, func() {
			view, _ := t.store.Membership()
			t.note(t, "replacement joins")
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
			t.log("%v: %s %v returns %v", t, c.verb, c.key, work.Result())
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
		}
	case code == status.Cancelled && t.leaving:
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

func (k *key) name() []worker.Key { return []worker.Key{{Number: int64(k.number)}} }

func matrix(rows int) tensor.Tensor {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{int64(rows), columns}}
	return tensor.Tensor{Spec: spec, Data: tensor.BytesOf(make([]float32, rows*columns))}
}

func idTensor(ids []int64) []tensor.Tensor {
	return []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64, Shape: []int64{int64(len(ids))}}, Data: tensor.BytesOf(ids)}}
}

// newWrite gives a write the key's next column. ids is nil for every row.
func (t *trainer) newWrite(k *key, ids []int64, rows int) (*write, []tensor.Tensor) {
	w := &write{key: k, by: t, column: len(k.writes), ids: ids, round: round{t.step, t.turns[k]}, begun: t.events}
	k.writes = append(k.writes, w)
	value := matrix(rows)
	for row := range rows {
		tensor.View[float32](value.Data)[row*columns+w.column] = gradient
	}
	return w, []tensor.Tensor{value}
}

func (t *trainer) initialize(c call) {
	var request *node.Request
	var err error
	if k := c.key; k.kind == tableKey {
		request, err = t.store.InitTable(k.name()[0], table.Spec{Dim: columns, Scale: 1, MaxRows: k.maxRows, AdmitAfter: 1})
	} else if slices.ContainsFunc(k.writes, func(w *write) bool { return w.by == t }) {
		return // as a replacement has
	} else {
		first, value := t.newWrite(k, nil, k.height)
		first.round = creation
		request, err = t.store.Init(k.name(), value)
	}
	if err == nil && c.key.optimizer != nil {
		settings, _ := optim.New("sgd", c.key.optimizer)
		err = t.store.SetOptimizer(settings, c.key.name())
	}
	if err == nil && c.key.compressed {
		codec, _ := compress.New(map[string]string{"type": "fp16"})
		err = t.store.SetCompression(codec, c.key.name())
	}
	t.begin(c, request, err, true, func() {})
}

// transfer makes a push, a pull or both.
func (t *trainer) transfer(c call) {
	k, priority := c.key, int32(t.IntN(3))
	var ids []int64
	rows := k.height
	if k.kind == tableKey || k.kind == sparseKey && (c.verb == push || !c.whole && t.oneIn(2)) {
		ids = slices.DeleteFunc(slices.Clone(k.ids), func(int64) bool { return !c.whole && t.oneIn(2) })
		rows = len(ids)
	}
	var written *write
	var values, outs []tensor.Tensor
	if c.verb != pull {
		written, values = t.newWrite(k, ids, rows)
		t.turns[k]++
	}
	if c.verb != pull && k.kind != reduction { // a close cancels an all-reduce, where it delivers a push
		t.writes = append(t.writes, written)
	}
	if c.verb != push {
		outs = []tensor.Tensor{matrix(rows)}
	}
	seen := read{key: k, by: t, bound: round{t.step, t.turns[k]}, observer: !t.joined, settledAt: t.wokenAt, begun: t.events}
	request, err := t.startTransfer(c, ids, values, outs, priority)
	if err == nil && written != nil {
		request.Watch(func() {
			clear(values[0].Data) // a link that still reads it now loses the push
			written.completed = t.events
		})
		written.outcome = request.Result
	}
	lastReduction := k.kind == reduction && t.step == len(t.steps)-1 // which must end before the close
	t.begin(c, request, err, c.whole || !t.joined || lastReduction || t.oneIn(2), func() {
		if outs != nil {
			k.record(seen, ids, tensor.View[float32](outs[0].Data))
		}
	})
}

func (t *trainer) startTransfer(c call, ids []int64, values, outs []tensor.Tensor, priority int32) (*node.Request, error) {
	switch name := c.key.name(); {
	case c.key.kind == reduction:
		return t.store.Collective(&collective.Call{Kind: collective.AllReduce, Name: c.key.String(), Inputs: values, Outputs: outs, Priority: priority})
	case c.verb == pushPull:
		return t.store.PushPull(name, values, outs, priority)
	case c.verb == push && ids != nil:
		return t.store.PushRows(name, idTensor(ids), values, priority)
	case c.verb == push:
		return t.store.Push(name, values, priority)
	case ids != nil:
		return t.store.PullRows(name, idTensor(ids), outs, priority)
	default:
		return t.store.Pull(name, outs, priority)
	}
}

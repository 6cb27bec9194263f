package sim

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

type keyKind string

const (
	denseKey  keyKind = "dense"
	sparseKey keyKind = "row-sparse"
	tableKey  keyKind = "table"
	// ownedKey is a table in which each worker pushes, sets, deletes and pulls only rows of its own.
	ownedKey keyKind = "owned"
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
	table  table.Spec
	// born is the step in which it is initialized.
	born int
	// An opaque key takes random values through any optimizer and codec, so the model cannot read it. Its pulls are
	// held against each other's, and against those of the undisturbed job.
	opaque bool
	codec  map[string]string
	// optimizer has the settings of class, or is nil.
	class     string
	optimizer map[string]float64

	writes []*write // by column
	reads  []*read
	// results has a checksum of the first whole value that was pulled before each round.
	results map[round]uint32
}

func (k *key) String() string { return fmt.Sprintf("%s key %d", k.kind, k.number) }

func (k *key) name() []worker.Key {
	if k.kind == reduction {
		return []worker.Key{{Named: true, Name: k.String()}}
	}
	return []worker.Key{{Number: int64(k.number)}}
}

func (k *key) isTable() bool { return k.kind == tableKey || k.kind == ownedKey }

func (k *key) mayRefuse() bool { return k.table.Budgeted() && !k.table.Evict }

func (w *world) planKey(number int) *key {
	k := &key{world: w, number: number, table: table.Spec{Dim: columns, Scale: 1, AdmitAfter: 1}, class: "sgd", results: map[round]uint32{}}
	k.kind = pick(w, denseKey, denseKey, denseKey, denseKey, sparseKey, sparseKey, tableKey, tableKey, ownedKey)
	k.height = pick(w, 1, 70, 130, 130, 260, 512)
	if w.async {
		k.height = pick(w, 1, 1, 70, 1030) // such a store cuts only a key that is larger than a frame
	}
	k.height = (k.height + w.scale - 1) / w.scale
	if number > 0 && !w.async && w.oneIn(4) {
		k.kind = reduction
	}
	// The others' barriers wait for an asynchronous replacement, so it must not wait for their init.
	if number > 0 && k.kind != reduction && (!w.elastic || !w.async) && w.oneIn(2) {
		k.born = w.IntN(len(w.steps))
	}
	k.planIDs()
	k.opaque = k.kind != ownedKey && (w.deterministic && w.replicated() && !w.oneIn(3) || w.oneIn(12))
	switch {
	case k.kind == ownedKey:
		k.optimizer = map[string]float64{"lr": 1, "maximize": 1}
	case k.opaque:
		k.planOpaqueRule()
	case k.kind != reduction:
		k.planLegibleRule()
	}
	k.planClipping()
	w.log("%v: %d rows, born in step %d, %v, codec %v, %s %v", k, k.height, k.born, k.table, k.codec, k.class, k.optimizer)
	return k
}

// planClipping covers one key alone, since a worker may wait for one key before it pushes the next. The model can read
// only a gradient that is within the limit.
func (k *key) planClipping() {
	if k.number > 0 || k.async || k.optimizer == nil || k.seed%5 != 4 {
		return
	}
	k.optimizer["max_grad_norm"] = 1e30
	if k.opaque {
		k.optimizer["max_grad_norm"] = 0.5
	}
}

func (k *key) planIDs() {
	for range 12 {
		switch k.kind {
		case sparseKey:
			k.ids = append(k.ids, k.Int64N(int64(k.height)))
		case tableKey:
			k.ids = append(k.ids, int64(k.Uint64()))
		default:
		}
	}
	slices.Sort(k.ids)
	k.ids = slices.Compact(k.ids)
}

// planLegibleRule keeps to arithmetic that is exact on the model's values.
func (k *key) planLegibleRule() {
	if k.kind == tableKey && k.oneIn(2) {
		k.table.MaxRows = int64(k.between(4, 24))
	}
	if k.kind == denseKey && k.oneIn(4) {
		k.codec = map[string]string{"type": "fp16"}
	}
	if !k.oneIn(4) {
		k.optimizer = map[string]float64{"lr": 1, "maximize": 1}
	}
	if k.optimizer != nil && !k.async {
		k.optimizer["average"] = pick(k.world, 0.0, 1, 1)
		k.optimizer["momentum"] = pick(k.world, 0, 0, 0.5)
	}
}

var statefulCodecs = []map[string]string{
	{"type": "topk", "k": "0.1"}, {"type": "randomk", "k": "0.1", "seed": "3"}, {"type": "onebit"}, {"type": "int8"},
	{"type": "2bit"}, {"type": "dithering", "k": "4", "seed": "5", "ef": "true"}, {"type": "bf16", "ef": "true"},
}

// planOpaqueRule gives the key as much state as it can have.
func (k *key) planOpaqueRule() {
	if k.kind == reduction || k.kind == denseKey && !k.oneIn(3) {
		k.codec = pick(k.world, statefulCodecs...)
	}
	if k.kind == reduction || k.codec != nil && k.oneIn(2) {
		return // a sum that is the result is encoded again, with a residual on its server
	}
	k.class = pick(k.world, "adam", "adamw", "adagrad", "rmsprop", "ftrl", "sgd")
	k.optimizer = map[string]float64{"lr": 0.1}
	if k.class == "sgd" || k.class == "rmsprop" {
		k.optimizer["momentum"] = 0.9
	}
	if k.kind == tableKey {
		k.table.Initializer, k.table.Seed = table.Uniform, 7
		k.table.AdmitAfter = pick[int64](k.world, 1, 1, 2)
		k.table.MaxAge = pick[int64](k.world, 0, 0, 2)
		k.table.MaxRows = pick[int64](k.world, 0, 6)
		k.table.Evict = k.table.MaxRows > 0
	}
}

package sim

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/optim"
)

// This file has a trainer's calls on keys.

func matrix(rows int) tensor.Tensor {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{int64(rows), columns}}
	return tensor.Tensor{Spec: spec, Data: tensor.BytesOf(make([]float32, rows*columns))}
}

func idTensor(ids []int64) []tensor.Tensor {
	return []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64, Shape: []int64{int64(len(ids))}}, Data: tensor.BytesOf(ids)}}
}

// newWrite gives a write the key's next column, or random values if the key is opaque. ids is nil for every row.
func (t *trainer) newWrite(k *key, ids []int64, rows int) (*write, []tensor.Tensor) {
	w := &write{key: k, by: t, column: len(k.writes), ids: ids, round: round{t.step, t.turns[k]}, begun: t.events}
	if current := t.node.Map(t.group()); current != nil {
		w.epoch = current.Epoch
	}
	value := matrix(rows)
	elements := tensor.View[float32](value.Data)
	if k.opaque {
		for i := range elements {
			elements[i] = t.choices.Float32() - 0.5
		}
		return w, []tensor.Tensor{value}
	}
	k.writes = append(k.writes, w)
	for row := range rows {
		elements[row*columns+w.column] = gradient
	}
	return w, []tensor.Tensor{value}
}

func (t *trainer) initialize(c call) {
	k := c.key
	var request *node.Request
	var err error
	switch {
	case k.isTable():
		request, err = t.store.InitTable(k.name()[0], k.table)
	case t.created[k]:
		return // as a replacement has
	default:
		first, value := t.newWrite(k, nil, k.height)
		first.round = creation
		request, err = t.store.Init(k.name(), value)
	}
	t.created[k] = true
	if err == nil {
		err = t.setRule(k)
	}
	t.begin(c, request, err, true, func() {})
}

func (t *trainer) setRule(k *key) error {
	if k.optimizer != nil {
		settings, err := optim.New(k.class, k.optimizer)
		if err != nil {
			return err
		}
		if err = t.store.SetOptimizer(settings, k.name()); err != nil {
			return err
		}
	}
	codec, err := compress.New(k.codec)
	if codec == nil {
		return err
	}
	return t.store.SetCompression(codec, k.name())
}

// transfer makes a push, a pull or both.
func (t *trainer) transfer(c call) {
	k := c.key
	var ids []int64
	rows := k.height
	if k.kind == tableKey || k.kind == sparseKey && (c.verb == push || !c.whole && t.choices.IntN(2) == 0) {
		ids = slices.DeleteFunc(slices.Clone(k.ids), func(int64) bool { return !c.whole && t.choices.IntN(2) == 0 })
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
		t.pulls++
	}
	seen := read{key: k, by: t, bound: round{t.step, t.turns[k]}, observer: !t.joined, settledAt: t.wokenAt, begun: t.events}
	pulled := result{pullID: pullID{k.number, t.pulls}, bound: seen.bound, final: c.whole}
	request, err := t.startTransfer(c, ids, values, outs)
	if err == nil && written != nil {
		request.Watch(func() {
			clear(values[0].Data) // a link that still reads it now loses the push
			written.completed = t.events
		})
		written.outcome = request.Result
	}
	lastReduction := k.kind == reduction && t.step == len(t.steps)-1 // which must end before the close
	t.begin(c, request, err, c.whole || !t.joined || lastReduction || t.oneIn(2), func() {
		if outs == nil {
			return
		}
		t.noteResult(pulled, outs[0].Data, ids == nil || c.whole)
		if !k.opaque {
			k.record(seen, ids, tensor.View[float32](outs[0].Data))
		}
	})
}

func (t *trainer) startTransfer(c call, ids []int64, values, outs []tensor.Tensor) (*node.Request, error) {
	switch name, priority := c.key.name(), int32(t.IntN(3)); {
	case c.key.kind == reduction:
		if !t.created[c.key] {
			t.created[c.key] = true
			if err := t.setRule(c.key); err != nil {
				return nil, err
			}
		}
		return t.store.Collective(&collective.Call{Kind: collective.AllReduce, Name: name[0].Name, Inputs: values, Outputs: outs, Priority: priority})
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

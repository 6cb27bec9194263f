package kvstore

import (
	"cmp"
	"encoding/json"
	"io"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/buffer"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/feedback"
)

// This file moves what workers carry to and from member 0. The ways in are gatherResiduals and scatterResiduals.

// residualBatchBytes bounds what any member holds of another's planes.
const residualBatchBytes = 4 << 20

// Member 0 leads a save with orders, so it can break off at any point by sharing its failure instead.
const (
	orderEnd      = iota
	orderDescribe // what every member carries
	orderSend     // a member's next batch
)

// workerResiduals is what the members carry, as member 0 sees it during a save.
type workerResiduals struct {
	errand *errand
	byRank [][]checkpoint.Feedback
}

// gatherResiduals runs save on member 0, while the others answer its orders. All get its outcome.
func (e *errand) gatherResiduals(save func(*workerResiduals) error) error {
	own, err := e.describeCarried()
	if err != nil {
		return err
	}
	if e.Rank != 0 {
		return e.followOrders(own)
	}
	workers := &workerResiduals{errand: e}
	if _, err = e.share(0, nil, wire.Fields(nil).Int(orderDescribe)); err != nil {
		return err
	}
	if workers.byRank, err = e.gatherDescriptions(own); err == nil {
		err = save(workers)
	}
	_, err = e.share(0, err, wire.Fields(nil).Int(orderEnd))
	return err
}

func (e *errand) followOrders(own []checkpoint.Feedback) error {
	unsent := e.batchesOf(own)
	for {
		order, err := e.share(0, nil, nil)
		if err != nil {
			return err
		}
		switch order.Int(orderSend) {
		case orderEnd:
			return order.Err()
		case orderDescribe:
			_, err = e.gatherDescriptions(own)
		case orderSend:
			var data []byte
			from := order.Int(len(e.Members) - 1)
			if from == e.Rank {
				data, err = e.copyOut(unsent[0])
				unsent = unsent[1:]
			}
			err = cmp.Or(err, e.transfer(from, 0, data))
		}
		if err != nil {
			return err
		}
	}
}

// write streams one member's planes.
func (w *workerResiduals) write(rank int, out io.Writer) (err error) {
	e := w.errand
	if len(w.byRank[rank]) == 0 {
		return nil
	}
	for _, next := range e.batchesOf(w.byRank[rank]) {
		data := e.stage(next.bytes)
		if rank == 0 {
			data, err = e.copyOut(next)
		} else if _, err = e.share(0, nil, wire.Fields(nil).Int(orderSend).Int(rank)); err == nil {
			err = e.transfer(rank, 0, data)
		}
		if err == nil {
			_, err = out.Write(data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// describeCarried is never nil, which a manifest would spell as null.
func (e *errand) describeCarried() (all []checkpoint.Feedback, err error) {
	all = []checkpoint.Feedback{}
	err = e.do(func() (*core.Request, error) {
		for _, key := range e.keysInOrder() {
			known := e.keys[key]
			if known.carried.chunks == nil {
				continue
			}
			kept := describeFeedback(key, known, known.carried.chunks)
			kept.Pushes = known.carried.pushes
			for _, plane := range []string{checkpoint.Residual, checkpoint.Momentum} {
				if slices.ContainsFunc(known.carried.chunks, func(state feedback.State) bool { return *planeOf(&state, plane) != nil }) {
					kept.Planes = append(kept.Planes, plane)
				}
			}
			all = append(all, kept)
		}
		return nil, nil
	})
	return all, err
}

// gatherDescriptions has a result on member 0 alone.
func (e *errand) gatherDescriptions(own []checkpoint.Feedback) ([][]checkpoint.Feedback, error) {
	text, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	lengths := make([]int64, len(e.Members))
	if len(own) > 0 {
		lengths[e.Rank] = int64(len(text))
	}
	sum := []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64, Shape: []int64{int64(len(lengths))}}, Data: tensor.BytesOf(lengths)}}
	err = e.collect(collective.Call{Kind: collective.AllReduce, Inputs: sum, Outputs: sum})
	byRank := [][]checkpoint.Feedback{own}
	for rank := 1; err == nil && rank < len(lengths); rank++ {
		if byRank = append(byRank, []checkpoint.Feedback{}); lengths[rank] == 0 {
			continue
		}
		if e.Rank != 0 {
			err = e.transfer(rank, 0, text)
		} else if err = e.transfer(rank, 0, e.stage(int(lengths[rank]))); err == nil {
			err = json.Unmarshal(e.staging[:lengths[rank]], &byRank[rank])
		}
	}
	return byRank, err
}

// piece is one chunk of one plane of what a worker carries.
type piece struct {
	key   *entry
	plane string
	chunk int
	run   checkpoint.Run
}

func (p piece) bytes() int { return 4 * p.key.grid.Length(p.chunk) }

func planeOf(state *feedback.State, plane string) **buffer.Buffer {
	if plane == checkpoint.Momentum {
		return &state.Momentum
	}
	return &state.Residual
}

// residualBatch is pieces that lie end to end.
type residualBatch struct {
	pieces []piece
	bytes  int
}

// batchesOf cuts one member's planes alike on both ends of a transfer.
func (e *errand) batchesOf(all []checkpoint.Feedback) (batches []residualBatch) {
	for i := range all {
		key, _ := feedbackKey(&all[i])
		known := e.keys[key]
		for _, plane := range all[i].Planes {
			for chunk, run := range runsByChunk(all[i].Runs, known.grid) {
				next := piece{known, plane, chunk, run}
				if len(batches) == 0 || batches[len(batches)-1].bytes+next.bytes() > residualBatchBytes {
					batches = append(batches, residualBatch{})
				}
				last := &batches[len(batches)-1]
				last.pieces, last.bytes = append(last.pieces, next), last.bytes+next.bytes()
			}
		}
	}
	return batches
}

func (e *errand) copyOut(batch residualBatch) ([]byte, error) {
	data := e.stage(batch.bytes)
	return data, e.do(func() (*core.Request, error) {
		rest := data
		for _, next := range batch.pieces {
			if held := *planeOf(&next.key.carried.chunks[next.chunk], next.plane); held != nil {
				copy(rest, held.Data)
			} else {
				clear(rest[:next.bytes()])
			}
			rest = rest[next.bytes():]
		}
		return nil, nil
	})
}

// scatterResiduals replaces all that every member carries. saved may be nil, and only member 0 has a reader.
// Every member can tell the series of transfers from saved, and a failure here fails the store, so it needs no orders.
func (e *errand) scatterResiduals(saved *checkpoint.Compression, reader *checkpoint.Reader) error {
	var byRank [][]checkpoint.Feedback
	if saved != nil {
		byRank = saved.Workers
	}
	err := e.do(func() (*core.Request, error) {
		e.resetCarried(byRank)
		return nil, nil
	})
	for rank := 0; err == nil && rank < len(byRank); rank++ {
		var in io.Reader
		if reader != nil {
			in = reader.Plane(checkpoint.FeedbackPlane(rank))
		}
		err = e.deliverPlanes(byRank[rank], rank%len(e.Members), in)
	}
	return err
}

func (e *errand) deliverPlanes(all []checkpoint.Feedback, heir int, in io.Reader) (err error) {
	for _, next := range e.batchesOf(all) {
		var data []byte
		if e.Rank == 0 || e.Rank == heir {
			data = e.stage(next.bytes)
		}
		if e.Rank == 0 {
			_, err = io.ReadFull(in, data)
		}
		if err == nil && heir != 0 {
			err = e.transfer(0, heir, data)
		}
		if err == nil && e.Rank == heir {
			err = e.do(func() (*core.Request, error) { return nil, e.copyIn(next, data) })
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// resetCarried drops the planes, and takes push counts, codecs and rates from the ranks that this member stands for.
func (e *errand) resetCarried(byRank [][]checkpoint.Feedback) {
	for _, known := range e.keys {
		known.carried.drop()
		known.carried = carried{}
	}
	isNew := e.Rank >= len(byRank)
	for rank, all := range byRank {
		for i := 0; i < len(all) && (isNew || rank%len(e.Members) == e.Rank); i++ {
			key, _ := feedbackKey(&all[i])
			known := e.keys[key]
			if known.carried.chunks == nil {
				known.carried = carried{pushes: all[i].Pushes, chunks: make([]feedback.State, known.grid.Chunks)}
			}
			if !isNew {
				e.label(key, runsByChunk(all[i].Runs, known.grid))
			}
		}
	}
}

// label gives a chunk the first codec and rate that it is offered. Workers of an asynchronous store can differ in
// whether they have pushed since a change of codec: then the one in force wins, as a push would drop the other's planes.
func (e *errand) label(key Key, byChunk []checkpoint.Run) {
	inForce, _ := e.codecs.of(Key{Named: key.Named, Name: key.Name, Number: key.Number})
	chunks := e.keys[key].carried.chunks
	for chunk, run := range byChunk {
		if state := &chunks[chunk]; state.Codec == "" || state.Codec != run.Codec && run.Codec == inForce.Name() {
			state.Codec, state.Rate = run.Codec, run.Rate
		}
	}
}

// copyIn adds to the planes that earlier ranks have left here.
func (e *errand) copyIn(batch residualBatch, data []byte) (err error) {
	for _, next := range batch.pieces {
		given, state := data[:next.bytes()], &next.key.carried.chunks[next.chunk]
		if data = data[len(given):]; next.run.Codec == "" || next.run.Codec != state.Codec {
			continue
		}
		if next.plane == checkpoint.Residual && next.run.Rate > 0 && state.Rate > 0 && next.run.Rate != state.Rate {
			values, carry := tensor.View[float32](given), float32(next.run.Rate/state.Rate)
			for i := range values {
				values[i] *= carry
			}
		}
		if held := planeOf(state, next.plane); *held != nil {
			reduce.Accumulate(tensor.Float32, (*held).Data, given)
		} else if *held, err = e.Node.Engine.Pool.Copy(given); err != nil {
			return err
		}
	}
	return nil
}

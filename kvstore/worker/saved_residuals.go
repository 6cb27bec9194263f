package worker

import (
	"cmp"
	"encoding/json"
	"io"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/compress/feedback"
)

// residualTransfer moves what workers carry from push to push to and from member 0, for a save or a load.
type residualTransfer struct {
	*lockstep
	memory []byte
	// byRank is what the members carry, as member 0 sees it during a save.
	byRank [][]checkpoint.Feedback
}

// scratch is memory for one batch, which is valid until the next.
func (r *residualTransfer) scratch(bytes int) []byte {
	r.memory = slices.Grow(r.memory[:0], bytes)[:bytes]
	return r.memory
}

// residualBatchBytes bounds what any member holds of another's planes.
const residualBatchBytes = 4 << 20

// Member 0 leads a save with orders, so it can break off at any point by sharing its failure instead.
const (
	orderEnd      = iota
	orderDescribe // what every member carries
	orderSend     // a member's next batch
)

// gather runs save on member 0, while the others answer its orders. All get its outcome.
func (r *residualTransfer) gather(save func() error) error {
	own, err := r.describeCarried()
	if err != nil {
		return err
	}
	if r.store.Rank != 0 {
		return r.followOrders(own)
	}
	if _, err = r.share(0, nil, wire.Fields(nil).Int(orderDescribe)); err != nil {
		return err
	}
	r.byRank, err = r.gatherDescriptions(own)
	if err == nil {
		err = save()
	}
	_, err = r.share(0, err, wire.Fields(nil).Int(orderEnd))
	return err
}

func (r *residualTransfer) followOrders(own []checkpoint.Feedback) error {
	unsent := r.batchesOf(own)
	for {
		order, err := r.share(0, nil, nil)
		if err != nil {
			return err
		}
		switch order.Int(orderSend) {
		case orderEnd:
			return order.Err()
		case orderDescribe:
			_, err = r.gatherDescriptions(own)
		case orderSend:
			var data []byte
			from := order.Int(len(r.store.Members) - 1)
			if from == r.store.Rank {
				data, err = r.copyOut(unsent[0])
				unsent = unsent[1:]
			}
			err = cmp.Or(err, r.transfer(from, 0, data))
		}
		if err != nil {
			return err
		}
	}
}

// write streams one member's planes.
func (r *residualTransfer) write(rank int, out io.Writer) (err error) {
	if len(r.byRank[rank]) == 0 {
		return nil
	}
	for _, next := range r.batchesOf(r.byRank[rank]) {
		data := r.scratch(next.bytes)
		if rank == 0 {
			data, err = r.copyOut(next)
		} else if _, err = r.share(0, nil, wire.Fields(nil).Int(orderSend).Int(rank)); err == nil {
			err = r.transfer(rank, 0, data)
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
func (r *residualTransfer) describeCarried() (all []checkpoint.Feedback, err error) {
	all = []checkpoint.Feedback{}
	err = r.locked(func() error {
		var carrying []Key
		for key, known := range r.store.keys {
			if known.carried.chunks != nil {
				carrying = append(carrying, key)
			}
		}
		slices.SortFunc(carrying, func(a, b Key) int { return cmp.Compare(r.store.keys[a].layout.ID, r.store.keys[b].layout.ID) })
		for _, key := range carrying {
			known := r.store.keys[key]
			kept := describeFeedback(key, known, func(chunk int) (string, float64) {
				return known.carried.chunks[chunk].Codec, known.carried.chunks[chunk].Rate
			})
			kept.Pushes = known.carried.pushes
			for _, plane := range []string{checkpoint.Residual, checkpoint.Momentum} {
				if slices.ContainsFunc(known.carried.chunks, func(state feedback.State) bool { return *planeOf(&state, plane) != nil }) {
					kept.Planes = append(kept.Planes, plane)
				}
			}
			all = append(all, kept)
		}
		return nil
	})
	return all, err
}

// gatherDescriptions has a result on member 0 alone.
func (r *residualTransfer) gatherDescriptions(own []checkpoint.Feedback) ([][]checkpoint.Feedback, error) {
	text, err := json.Marshal(own)
	if err != nil {
		return nil, err
	}
	lengths := make([]int64, len(r.store.Members))
	if len(own) > 0 {
		lengths[r.store.Rank] = int64(len(text))
	}
	sum := []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Int64, Shape: []int64{int64(len(lengths))}}, Data: tensor.BytesOf(lengths)}}
	err = r.collect(collective.Call{Kind: collective.AllReduce, Inputs: sum, Outputs: sum})
	byRank := [][]checkpoint.Feedback{own}
	for rank := 1; err == nil && rank < len(lengths); rank++ {
		byRank = append(byRank, []checkpoint.Feedback{})
		if lengths[rank] == 0 {
			continue
		}
		if r.store.Rank != 0 {
			err = r.transfer(rank, 0, text)
		} else if err = r.transfer(rank, 0, r.scratch(int(lengths[rank]))); err == nil {
			err = json.Unmarshal(r.memory[:lengths[rank]], &byRank[rank])
		}
	}
	return byRank, err
}

// piece is one chunk of one plane of what a worker carries.
type piece struct {
	key   *entry // nil if this member has forgotten it
	bytes int
	plane string
	chunk int
	run   checkpoint.Run
}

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
func (r *residualTransfer) batchesOf(all []checkpoint.Feedback) (batches []residualBatch) {
	for i := range all {
		key, spec := feedbackKey(&all[i])
		grid := r.store.gridOf(spec, all[i].AllReduce)
		for _, plane := range all[i].Planes {
			for chunk, run := range runsByChunk(all[i].Runs, grid) {
				next := piece{r.store.keys[key], 4 * grid.Length(chunk), plane, chunk, run}
				if len(batches) == 0 || batches[len(batches)-1].bytes+next.bytes > residualBatchBytes {
					batches = append(batches, residualBatch{})
				}
				last := &batches[len(batches)-1]
				last.pieces = append(last.pieces, next)
				last.bytes += next.bytes
			}
		}
	}
	return batches
}

func (r *residualTransfer) copyOut(batch residualBatch) ([]byte, error) {
	data := r.scratch(batch.bytes)
	return data, r.locked(func() error {
		rest := data
		for _, next := range batch.pieces {
			if held := *planeOf(&next.key.carried.chunks[next.chunk], next.plane); held != nil {
				copy(rest, held.Data)
			} else {
				clear(rest[:next.bytes])
			}
			rest = rest[next.bytes:]
		}
		return nil
	})
}

// scatter replaces all that every member carries. saved may be nil, and only member 0 has a reader.
// Every member can tell the series of transfers from saved, and a failure here fails the store, so it needs no orders.
func (r *residualTransfer) scatter(saved *checkpoint.Compression, reader *checkpoint.Reader) error {
	var byRank [][]checkpoint.Feedback
	if saved != nil {
		byRank = saved.Workers
	}
	err := r.locked(func() error {
		r.resetCarried(byRank)
		return nil
	})
	for rank := 0; err == nil && rank < len(byRank); rank++ {
		var in io.Reader
		if reader != nil {
			in = reader.Feedback(rank)
		}
		err = r.deliverPlanes(byRank[rank], rank%len(r.store.Members), in)
	}
	return err
}

func (r *residualTransfer) deliverPlanes(all []checkpoint.Feedback, receiver int, in io.Reader) (err error) {
	for _, next := range r.batchesOf(all) {
		var data []byte
		if r.store.Rank == 0 || r.store.Rank == receiver {
			data = r.scratch(next.bytes)
		}
		if r.store.Rank == 0 {
			_, err = io.ReadFull(in, data)
		}
		if err == nil && receiver != 0 {
			err = r.transfer(0, receiver, data)
		}
		if err == nil && r.store.Rank == receiver {
			err = r.locked(func() error { return r.copyIn(next, data) })
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// resetCarried drops the planes, and takes push counts, codecs and rates from the ranks that this member stands for.
func (r *residualTransfer) resetCarried(byRank [][]checkpoint.Feedback) {
	for key, known := range r.store.keys {
		delete(r.store.restoring, key)
		known.carried.drop()
		known.carried = carried{}
	}
	isNew := r.store.Rank >= len(byRank)
	for rank, all := range byRank {
		for i := range all {
			key, _ := feedbackKey(&all[i])
			known := r.store.keys[key]
			if known.carried.chunks == nil {
				// A member that saved nothing of the key must still count with the others, since nonces come from that.
				known.carried.pushes = all[i].Pushes
			}
			if !isNew && rank%len(r.store.Members) != r.store.Rank {
				continue
			}
			if known.carried.chunks == nil {
				known.carried.chunks = make([]feedback.State, known.grid.Chunks)
			}
			r.label(key, runsByChunk(all[i].Runs, known.grid))
		}
	}
}

// label gives a chunk the first codec and rate that it is offered. Workers of an asynchronous store can differ in
// whether they have pushed since a change of codec: then the one in force wins, as a push would drop the other's planes.
func (r *residualTransfer) label(key Key, byChunk []checkpoint.Run) {
	inForce, _ := r.store.codecs.of(Key{Named: key.Named, Name: key.Name, Number: key.Number})
	chunks := r.store.keys[key].carried.chunks
	for chunk, run := range byChunk {
		if state := &chunks[chunk]; state.Codec == "" || state.Codec != run.Codec && run.Codec == inForce.Name() {
			state.Codec, state.Rate = run.Codec, run.Rate
		}
	}
}

// copyIn adds to the planes that earlier ranks have left here.
func (r *residualTransfer) copyIn(batch residualBatch, data []byte) (err error) {
	for _, next := range batch.pieces {
		given, state := data[:next.bytes], &next.key.carried.chunks[next.chunk]
		data = data[len(given):]
		if next.run.Codec == "" || next.run.Codec != state.Codec {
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
		} else if *held, err = r.store.Node.Loop.Pool.Copy(given); err != nil {
			return err
		}
	}
	return nil
}

package reader

import (
	"context"
	"sync"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/rows"
)

const (
	verbPullRows = "row_sparse_pull"
	// A request has at most mostIDs. An id of a table on disk counts diskCost times, so that a reply is never long in coming.
	mostIDs  = gateway.MaxRequestBytes / 8 / 2
	diskCost = 8
)

var selections = sync.Pool{New: func() any { return new(rows.Selection) }}

// rowWork is some of the distinct ids of one key's call, which lie in one part.
type rowWork struct {
	part    reads.Part
	key     *protocol.Layout
	chosen  *rows.Selection
	numbers []int32
	out     []byte
}

// PullRows copies the present rows of each key's ids. Each row is whole, and an id that is repeated gets one value.
// Rows may be of different rounds. It admits no row to a table, and counts as no use of one.
func (r *Reader) PullRows(ctx context.Context, names []string, ids, outs []tensor.Tensor) error {
	chosen := make([]*rows.Selection, len(names))
	defer func() {
		for _, used := range chosen {
			if used != nil && cap(used.Next) <= rows.LargestKept {
				selections.Put(used)
			}
		}
	}()
	return r.retryOnKeys(ctx, verbPullRows, func(c *keyCall) error {
		keys, err := c.lookup(names)
		for i := 0; err == nil && i < len(keys); i++ {
			err = selectRows(keys[i], ids[i], outs[i], &chosen[i])
		}
		for i := 0; err == nil && i < len(keys); i++ {
			err = c.planRows(keys[i], chosen[i], outs[i].Data)
		}
		if err != nil {
			return err
		}
		return c.exchange((*keyHost).askRows)
	})
}

// selectRows copies the ids only once, since an earlier attempt may have written over them if the output shares their memory.
func selectRows(key *protocol.Layout, ids, out tensor.Tensor, chosen **rows.Selection) error {
	if err := key.CheckRows(key.Name, verbPullRows, ids.Spec, out.Spec); err != nil {
		return err
	}
	if count := ids.Elements(); count > rows.MaxIDs {
		return status.Errorf(status.Argument, "%s of key %s has %d ids; the limit is %d", verbPullRows, key.Name, count, rows.MaxIDs)
	}
	if *chosen == nil {
		*chosen = selections.Get().(*rows.Selection)
		(*chosen).Reset(ids.Elements())
		(*chosen).Append(tensor.View[int64](ids.Data))
	}
	return key.CheckIDs(key.Name, (*chosen).IDs)
}

func (c *keyCall) planRows(key *protocol.Layout, chosen *rows.Selection, out []byte) error {
	chosen.Split(len(key.Parts), key.PartOfRow)
	for index := range key.Parts {
		if numbers := chosen.Part(index); len(numbers) > 0 {
			host, part, err := c.partOf(key, index)
			if err != nil {
				return err
			}
			host.rows = append(host.rows, rowWork{part, key, chosen, numbers, out})
		}
	}
	return nil
}

// takeRows removes as much of the host's work as one request holds, and gives the size of the reply.
func (h *keyHost) takeRows() (batch []rowWork, bytes int) {
	for room := mostIDs; len(h.rows) > 0 && len(batch) < reads.MostParts; {
		next := &h.rows[0]
		rowBytes, cost := next.key.ValueFormat().RowBytes, 1
		if next.key.Table != nil && next.key.Table.Tiered() {
			cost = diskCost
		}
		count := min(len(next.numbers), room/cost, (batchBytes-bytes)/rowBytes)
		if count == 0 {
			break
		}
		batch = append(batch, *next)
		batch[len(batch)-1].numbers = next.numbers[:count]
		room -= count * cost
		bytes += count * rowBytes
		if next.numbers = next.numbers[count:]; len(next.numbers) == 0 {
			h.rows = h.rows[1:]
		}
	}
	return batch, bytes
}

var idMemory = sync.Pool{New: func() any { return new([]int64) }}

func (h *keyHost) askRows() (receive func() error, err error) {
	batch, bytes := h.takeRows()
	if len(batch) == 0 {
		return nil, nil
	}
	request := reads.ReadRows{Continues: h.askedRows}
	h.askedRows = true
	memory := idMemory.Get().(*[]int64)
	defer idMemory.Put(memory)
	ids := (*memory)[:0]
	for _, work := range batch {
		request.Parts = append(request.Parts, reads.Rows{Part: work.part, Count: len(work.numbers)})
		for _, number := range work.numbers {
			ids = append(ids, work.chosen.IDs[number])
		}
	}
	*memory = ids
	return func() error { return h.receiveRows(batch, bytes) }, h.client.Send(request, tensor.BytesOf(ids))
}

func (h *keyHost) receiveRows(batch []rowWork, bytes int) error {
	// With no repeats, an id's number is its position. Numbers ascend, so rows that are neighbors there arrive in place.
	if only := batch[0]; len(batch) == 1 && !only.chosen.Repeats() {
		if first, count := int(only.numbers[0]), len(only.numbers); int(only.numbers[count-1]) == first+count-1 {
			return h.receiveInto(only.out[first*(bytes/count):][:bytes])
		}
	}
	return h.receiveAndDeal(bytes, func(data []byte) {
		for _, work := range batch {
			rowBytes := work.key.ValueFormat().RowBytes
			for _, number := range work.numbers {
				for at := work.chosen.Occurrences[number].First; at != rows.End; at = work.chosen.Next[at] {
					copy(work.out[int(at)*rowBytes:], data[:rowBytes])
				}
				data = data[rowBytes:]
			}
		}
	})
}

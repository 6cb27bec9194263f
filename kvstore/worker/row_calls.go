package worker

import (
	"cmp"
	"math"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/snapshot"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// This file has the calls by which one worker writes and lists rows, with no round and no optimizer.

// writeBatchFrames bounds what is sent before it has been answered.
const writeBatchFrames = 64

// SetRows overwrites rows, and keeps their optimizer state. A repeated id takes its last row.
func (s *Store) SetRows(key Key, ids, values tensor.Tensor) (*node.Task, error) {
	return s.runOnKey("set_rows", writing, key, func(p *keyProcedure) error {
		if err := p.key.CheckRows(p.key.name, p.verb, ids.Spec, values.Spec); err != nil {
			return err
		}
		write, err := p.newRowWrite(ids)
		if err == nil && p.key.Table != nil {
			err = write.checkRoom()
		}
		if err != nil {
			return err
		}
		return write.send(values.Data, func(data []byte) protocol.Message { return &protocol.SetRows{Data: data} }, nil)
	})
}

// DeleteRows drops rows of a table, with their optimizer state.
func (s *Store) DeleteRows(key Key, ids tensor.Tensor) (*node.Task, error) {
	return s.runOnKey("delete_rows", writing, key, func(p *keyProcedure) error {
		if err := p.checkTable(); err != nil {
			return err
		}
		write, err := p.newRowWrite(ids)
		if err != nil {
			return err
		}
		return write.send(nil, func(data []byte) protocol.Message { return &protocol.DeleteRows{Data: data} }, nil)
	})
}

// SetInitializer changes the values of a table's rows that are not stored. It takes only those from first.
func (s *Store) SetInitializer(key Key, first table.Spec) (*node.Task, error) {
	return s.runOnKey("set_initializer", writing, key, func(p *keyProcedure) error {
		if err := p.checkTable(); err != nil {
			return err
		}
		spec := p.key.Table.WithFirstValues(first)
		if spec.Seed == table.RandomSeed {
			spec.Seed = s.newSeed(p.name, spec)
		}
		if err := cmp.Or(spec.Check(), p.awaitRounds()); err != nil {
			return err
		}
		return p.Ask(p.key.layout, snapshot.ToEveryPart(p.key.layout, &protocol.Initialize{Table: &spec}), nil)
	})
}

func (p *keyProcedure) checkTable() error {
	if p.key.Table == nil {
		return status.Errorf(status.Argument, "key %s is %v, not a table; %s takes the keys of init_table", p.key.name, p.key.Spec, p.verb)
	}
	return nil
}

// rowWrite is a call's distinct ids, by the part that holds them.
type rowWrite struct {
	*keyProcedure
	rows.Selection
}

func (p *keyProcedure) newRowWrite(ids tensor.Tensor) (*rowWrite, error) {
	if ids.DType != tensor.Int64 || ids.Elements() > rows.MaxIDs {
		return nil, status.Errorf(status.Argument, "the ids for key %s are %v; they must be int64, and at most %d", p.key.name, ids.Spec, rows.MaxIDs)
	}
	w, copied := &rowWrite{keyProcedure: p}, make([]int64, ids.Elements())
	if err := p.borrow(func() { copy(tensor.BytesOf(copied), ids.Data) }); err != nil {
		return nil, err
	}
	w.Reset(len(copied))
	w.Append(copied)
	if err := p.key.CheckIDs(p.key.name, w.IDs); err != nil {
		return nil, err
	}
	w.Split(len(p.key.channels), p.key.layout.PartOfRow)
	return w, p.awaitRounds()
}

// checkRoom refuses a write that some part could not hold, before any has changed.
func (w *rowWrite) checkRoom() error {
	if !w.key.Table.Budgeted() && !w.key.Table.Tiered() {
		return nil
	}
	needed, free := make([]int, len(w.key.channels)), make([]int, len(w.key.channels))
	err := w.send(nil, func(data []byte) protocol.Message { return &protocol.CountRows{Data: data} }, func(part int, reply protocol.Message) {
		if room, counted := reply.(*protocol.Room); counted {
			needed[part] += room.Absent
			free[part] = room.Free
		}
	})
	for part := 0; err == nil && part < len(needed); part++ {
		if needed[part] > free[part] {
			err = status.Errorf(status.Resource, "set_rows of key %s wrote nothing: it is %v, and %s has room for %d more rows, not %d; raise the budget",
				w.key.name, w.key.Table, w.store.Node.Roster.Name(w.key.channels[part].peer.ID), free[part], needed[part])
		}
	}
	if err != nil || !w.key.Table.Tiered() {
		return err
	}
	var requests []snapshot.Request
	for part, count := range needed {
		requests = append(requests, snapshot.Request{Part: part, Message: &protocol.ReserveRows{Count: count}})
	}
	return w.Ask(w.key.layout, requests, nil)
}

// send gives each part its ids, with their rows unless values is nil. take may be nil.
func (w *rowWrite) send(values []byte, message func(data []byte) protocol.Message, take func(part int, reply protocol.Message)) error {
	format := protocol.IDFormat
	if values != nil {
		format = w.key.WriteFormat()
	}
	for part := range w.key.channels {
		for batch := range slices.Chunk(w.Part(part), writeBatchFrames*format.PerFrame()) {
			var requests []snapshot.Request
			err := w.borrow(func() {
				for numbers := range slices.Chunk(batch, format.PerFrame()) {
					requests = append(requests, snapshot.Request{Part: part, Message: message(w.gather(format, numbers, values))})
				}
			})
			if err == nil {
				err = w.Ask(w.key.layout, requests, func(_ int, reply protocol.Message) error {
					if take != nil {
						take(part, reply)
					}
					return nil
				})
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *rowWrite) gather(format protocol.RowFormat, numbers []int32, values []byte) []byte {
	bytes := format.Bytes(len(numbers))
	data := tensor.BytesOf(make([]int64, (bytes+7)/8))[:bytes]
	batch := format.View(data, len(numbers))
	for i, number := range numbers {
		batch.IDs[i] = w.IDs[number]
		copy(batch.Rows[i*format.RowBytes:][:format.RowBytes], values[int(w.Occurrences[number].Last)*format.RowBytes:])
	}
	return data
}

// Scan is a place in a key's stored rows. The zero value is the start.
type Scan struct {
	// Cursor has a table's part in its high half, and that part's own cursor in the low.
	Cursor int64
	// Count is how many rows the last call filled in. It is 0 at the end.
	Count int
}

// ScanRows fills ids and out with a key's next stored rows, and moves scan on by the time that the task completes.
func (s *Store) ScanRows(key Key, scan *Scan, ids, out tensor.Tensor) (*node.Task, error) {
	return s.runOnKey("scan_rows", reading, key, func(p *keyProcedure) error {
		if err := p.key.CheckRows(p.key.name, p.verb, ids.Spec, out.Spec); err != nil {
			return err
		}
		if ids.Elements() == 0 || scan.Cursor < 0 {
			return status.Errorf(status.Argument, "scan_rows of key %s needs room for a row, and a cursor of 0 or from an earlier call", p.key.name)
		}
		scan.Count = 0
		if p.key.Table == nil {
			return p.scanMatrix(scan, ids, out)
		}
		err := p.awaitRounds()
		for err == nil && scan.Count < ids.Elements() && int(scan.Cursor>>32) < len(p.key.channels) {
			err = p.scanTable(scan, ids, out)
		}
		return err
	})
}

func (p *keyProcedure) scanMatrix(scan *Scan, ids, out tensor.Tensor) error {
	var next []int64
	for ; scan.Cursor < p.key.Spec.Shape[0] && len(next) < ids.Elements(); scan.Cursor++ {
		next = append(next, scan.Cursor)
	}
	scan.Count = len(next)
	pulled := make([]byte, len(out.Data)/ids.Elements()*len(next))
	if err := p.pullRows(next, pulled); err != nil {
		return err
	}
	return p.borrow(func() {
		copy(ids.Data, tensor.BytesOf(next))
		copy(out.Data, pulled)
	})
}

// scanTable adds one page, or moves on to the next part.
func (p *keyProcedure) scanTable(scan *Scan, ids, out tensor.Tensor) error {
	format, part, room := p.key.WriteFormat(), scan.Cursor>>32, ids.Elements()-scan.Count
	request := snapshot.Request{Part: int(part), Message: &protocol.ScanRows{Cursor: int(scan.Cursor & math.MaxInt32), Count: room}}
	return snapshot.Ask(p, p.key.layout, []snapshot.Request{request}, func(_ int, page *protocol.Page) error {
		count := len(page.Data) / format.Bytes(1)
		if count > room || len(page.Data) != format.Bytes(count) {
			return wire.Malformed("a page of table %s has %d bytes", p.key.name, len(page.Data))
		}
		scan.Cursor = part<<32 | int64(page.Cursor&math.MaxInt32)
		if count == 0 {
			scan.Cursor = (part + 1) << 32
		}
		if batch := format.View(page.Data, count); p.ctx.Err() == nil && !p.store.abandoned {
			copy(ids.Data[8*scan.Count:], tensor.BytesOf(batch.IDs))
			copy(out.Data[format.RowBytes*scan.Count:], batch.Rows)
		}
		scan.Count += count
		return nil
	})
}

package kvstore

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/tensor"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/table"
)

// InitTable is Init for a hash table.
func (s *Store) InitTable(key Key, spec table.Spec) (*core.Request, error) {
	return s.submit(func() (*core.Request, error) { return s.startTable(key, spec) })
}

func (s *Store) startTable(key Key, spec table.Spec) (*core.Request, error) {
	if err := spec.Check(); err != nil {
		return nil, err
	}
	return s.start(&call{verb: verbInit, table: &spec}, []Key{key}, []tensor.Tensor{{Spec: protocol.SpecOfTable(spec)}}, nil)
}

// PushRows contributes some rows to each key's next round.
func (s *Store) PushRows(keys []Key, ids, values []tensor.Tensor, priority int32) (*core.Request, error) {
	return s.begin(&call{verb: verbPushRows, priority: priority, ids: ids}, keys, values, nil)
}

// PullRows is Pull for some rows.
func (s *Store) PullRows(keys []Key, ids, outs []tensor.Tensor, priority int32) (*core.Request, error) {
	return s.begin(&call{verb: verbPullRows, priority: priority, ids: ids}, keys, nil, outs)
}

func describeForm(spec tensor.Spec, of *table.Spec) string {
	if of != nil {
		return of.String()
	}
	return spec.String()
}

func (e *entry) width() int { return int(e.spec.Shape[1]) }

// checkRows holds ids, and the tensor of their rows, against the key.
func (e *entry) checkRows(v verb, ids, data tensor.Tensor) error {
	if !protocol.HasRows(e.spec) {
		return status.Errorf(status.Argument, "%s needs a table, or a 2-D key of 1 to %d columns, but key %s holds %v", v, table.MaxWidth, e.name, e.spec)
	}
	if ids.DType != tensor.Int64 {
		return status.Errorf(status.Argument, "the ids for key %s are %v; they must be int64", e.name, ids.DType)
	}
	last := len(data.Shape) - 1
	if data.DType != e.spec.DType || last < 0 || data.Shape[last] != e.spec.Shape[1] || !slices.Equal(data.Shape[:last], ids.Shape) {
		wanted := tensor.Spec{DType: e.spec.DType, Shape: append(slices.Clone(ids.Shape), e.spec.Shape[1])}
		return status.Errorf(status.Argument, "%s of key %s has rows of %v, but its ids and the key's width of %d need %v",
			v, e.name, data.Spec, e.width(), wanted)
	}
	return nil
}

func (e *entry) checkIDs(ids []int64) error {
	height := e.spec.Shape[0]
	if e.table != nil {
		if height = e.table.Height; height == 0 {
			return nil
		}
	}
	for _, id := range ids {
		if uint64(id) >= uint64(height) {
			return status.Errorf(status.Argument, "id %d is outside key %s, which has %d rows numbered from 0", id, e.name, height)
		}
	}
	return nil
}

// includeRows is include for a call by rows. One of value and out is nil.
func (c *call) includeRows(key *entry, ids, value, out []tensor.Tensor) error {
	data := value
	if data == nil {
		data = out
	}
	if err := key.checkRows(c.verb, ids[0], data[0]); err != nil {
		return err
	}
	if a := key.gathering; a != nil {
		a.ids, a.values, a.outs = append(a.ids, ids...), append(a.values, value...), append(a.outs, out...)
		return nil
	}
	c.accesses = append(c.accesses, access{call: c, key: key, spec: key.spec, table: key.table, ids: ids, values: value, outs: out, settings: key.settings})
	key.gathering = &c.accesses[len(c.accesses)-1]
	return nil
}

// selectRows copies the ids, so that what was checked is what is sent.
func (a *access) selectRows() error {
	count := 0
	for _, ids := range a.ids {
		count += ids.Elements()
	}
	if most := rows.MaxIDs / len(a.key.store.Members); count > most {
		return status.Errorf(status.Argument, "%s of key %s has %d ids; the limit is %d", a.call.verb, a.key.name, count, most)
	}
	a.rows = a.key.store.selections.Take()
	a.rows.Reset(count)
	for _, ids := range a.ids {
		a.rows.Append(tensor.View[int64](ids.Data))
	}
	return a.key.checkIDs(a.rows.IDs)
}

// partOf finds the channel that carries an id.
func (e *entry) partOf(id int64) int {
	if e.table != nil {
		return table.Home(id, len(e.channels))
	}
	parts, element := e.layout.Parts, int(id)*e.width()
	low, high := 0, len(parts)-1
	for low < high {
		if middle := (low + high + 1) / 2; parts[middle].First*e.grid.ChunkElements <= element {
			low = middle
		} else {
			high = middle - 1
		}
	}
	return low
}

// rowAt finds a position's row among the tensors of a key that may be repeated in its call.
func rowAt(tensors []tensor.Tensor, position int32, rowBytes int) []byte {
	offset := int(position) * rowBytes
	for i := range tensors {
		if data := tensors[i].Data; offset < len(data) {
			return data[offset : offset+rowBytes]
		}
		offset -= len(tensors[i].Data)
	}
	panic(fmt.Sprintf("kvstore: position %d has no row", position))
}

// recycle keeps a finished call's memory for later ones.
func (s *Store) recycle(used *rows.Selection) {
	if cap(used.Next) <= rows.LargestKept {
		s.selections.Give(used, mostSpares)
	}
}

package sim

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/node"
)

// ownedRows is how many rows of an ownedKey each worker has. Nobody else touches them, and a worker's calls on a key
// take effect in order, so it knows exactly what each must hold.
const ownedRows = 6

// useOwnRows makes a push, a pull, a set_rows or a delete_rows.
func (t *trainer) useOwnRows(c call) {
	model := t.owned[c.key]
	var ids []int64
	for row := range ownedRows {
		if c.whole || t.choices.IntN(2) == 0 {
			ids = append(ids, int64(t.pid*ownedRows+row))
		}
	}
	rows := matrix(len(ids))
	values := tensor.View[float32](rows.Data)
	for i, id := range ids {
		amount := float32(1 + t.choices.IntN(1000))
		switch c.verb {
		case push:
			model[id%ownedRows] += amount
		case setRows:
			model[id%ownedRows] = amount
		case deleteRows:
			model[id%ownedRows] = 0
		default:
		}
		copy(values[i*columns:], slices.Repeat([]float32{amount}, columns))
	}
	t.owned[c.key] = model
	work, err := t.startOnRows(c, idTensor(ids), rows)
	t.begin(c, work, err, c.whole || !t.joined || t.oneIn(2), func() {
		if c.verb == setRows || c.verb == deleteRows {
			t.tally["rows are set or deleted"]++
		}
		// A close cancels a set_rows or a delete_rows, and lets the calls behind it go.
		for i := 0; c.verb == pull && !t.leaving && i < len(values); i++ {
			if id := ids[i/columns]; values[i] != model[id%ownedRows] {
				t.fail("row %d of %v is %v for %v, which left %v there", id, c.key, values[i], t, model[id%ownedRows])
			}
		}
	})
}

func (t *trainer) startOnRows(c call, ids []tensor.Tensor, rows tensor.Tensor) (node.Waitable, error) {
	switch name := c.key.name(); c.verb {
	case setRows:
		return t.store.SetRows(name[0], ids[0], rows)
	case deleteRows:
		return t.store.DeleteRows(name[0], ids[0])
	case push:
		return t.store.PushRows(name, ids, []tensor.Tensor{rows}, 0)
	default:
		return t.store.PullRows(name, ids, []tensor.Tensor{rows}, 0)
	}
}

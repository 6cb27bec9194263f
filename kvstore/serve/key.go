package serve

import (
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/scratch"
)

// key reads one key's values from the files.
type key struct {
	*checkpoint.Key
	// layers are the last save that has it whole, and each later one that changed it.
	layers []layer
}

type layer struct {
	values checkpoint.Region
	ids    *index // nil for the whole of a dense key
}

func (k *key) form() protocol.Form {
	if k.Table != nil {
		return protocol.TableForm(k.Table.Options)
	}
	return protocol.Form{Spec: k.Spec}
}

func (k *key) layout(id int) *protocol.Layout {
	layout := &protocol.Layout{Name: k.Label(), ID: uint32(id), Form: k.form()}
	layout.Grid = placement.GridOf(layout.Spec, false)
	layout.Parts = []placement.Part{{Chunks: layout.Grid.Chunks}}
	return layout
}

// storedBytes is the size of a row in the files.
func (k *key) storedBytes() int { return k.form().Width() * k.Spec.DType.Size() }

// find gives the newest layer that has an id, and its row there. The layer is -1 if it has no row.
func (k *key) find(id int64) (int, int64) {
	for i, held := range slices.Backward(k.layers) {
		if held.ids == nil {
			return i, id
		}
		switch row := held.ids.find(id); row {
		case unmentioned:
		case removed:
			return -1, 0
		default:
			return i, row
		}
	}
	return -1, 0
}

// wantedRows are rows of one layer: where each is in the file, and its place among the ids.
type wantedRows struct {
	offsets []int64
	places  []int
}

// readRows gives them as a worker's pull would.
func (k *key) readRows(ids []int64, into []byte) error {
	stored, size := k.storedBytes(), k.form().ValueFormat().RowBytes
	wanted, narrowed := make([]wantedRows, len(k.layers)), make([]byte, stored)
	for place, id := range ids {
		if k.Table == nil && (id < 0 || id >= k.Spec.Shape[0]) {
			return wire.Malformed("key %s has no row %d", k.Label(), id)
		}
		if held, row := k.find(id); held < 0 {
			k.Table.Options.ReadAbsent(id, tensor.View[float32](into[place*size:][:size]), narrowed)
		} else {
			wanted[held].offsets = append(wanted[held].offsets, k.layers[held].values.Offset+row*int64(stored))
			wanted[held].places = append(wanted[held].places, place)
		}
	}
	for held, rows := range wanted {
		if len(rows.places) == len(ids) && stored == size {
			return k.layers[held].read(rows.offsets, into)
		}
		data := make([]byte, len(rows.places)*stored)
		if err := k.layers[held].read(rows.offsets, data); err != nil {
			return err
		}
		for i, place := range rows.places {
			if to, from := into[place*size:][:size], data[i*stored:][:stored]; stored == size {
				copy(to, from)
			} else {
				reduce.Widen(k.Spec.DType, to, from)
			}
		}
	}
	return nil
}

func (l layer) read(offsets []int64, into []byte) error {
	if len(offsets) == 0 {
		return nil
	}
	if err := scratch.ReadFrom(l.values.File, offsets, into); err != nil {
		return status.Errorf(status.Resource, "cannot read the checkpoint file %q: %v", l.values.File.Name(), err)
	}
	return nil
}

// readBytes reads a dense key's value from an offset, with its deltas applied.
func (k *key) readBytes(into []byte, offset int64) error {
	if err := k.layers[0].values.ReadAt(into, offset); err != nil || len(k.layers) == 1 {
		return err
	}
	size, end := int64(k.storedBytes()), offset+int64(len(into))
	for id := offset / size; id*size < end; id++ {
		if held, row := k.find(id); held > 0 {
			first, last := max(id*size, offset), min((id+1)*size, end)
			if err := k.layers[held].values.ReadAt(into[first-offset:last-offset], row*size+first-id*size); err != nil {
				return fmt.Errorf("reading key %s: %w", k.Label(), err)
			}
		}
	}
	return nil
}

package pieces

import "github.com/gradwire/gradwire/core/base/buffer"

// Keeper takes each item that a snapshot still needs, just before it is first written.
type Keeper interface {
	Add(array, index int, item []byte)
}

// Originals is a Keeper for a reader that goes through the arrays in order. It is ready once it has its Pool.
type Originals struct {
	Pool *buffer.Pool

	arrays []blocks
	passed int
	err    error
}

// blocks holds one array's items, by runs of consecutive indexes.
type blocks struct {
	itemBytes, perBlock int
	byNumber            map[int]*block
	freed               int // blocks
}

const (
	blockItems = 256
	blockBytes = 64 << 10
)

type block struct {
	data *buffer.Buffer
	// places has each item's position in data, counted from 1.
	places [blockItems]uint16
}

// Add implements Keeper. If memory runs out, Err says so, and the update that caused the copy goes on.
func (o *Originals) Add(array, index int, item []byte) {
	if index < o.passed || o.err != nil {
		return
	}
	for len(o.arrays) <= array {
		o.arrays = append(o.arrays, blocks{})
	}
	all := &o.arrays[array]
	if all.byNumber == nil {
		*all = blocks{itemBytes: len(item), perBlock: min(blockItems, max(1, blockBytes/len(item))), byNumber: map[int]*block{}}
	}
	held := all.byNumber[index/all.perBlock]
	if held == nil {
		held = new(block)
		all.byNumber[index/all.perBlock] = held
	}
	if o.err = held.reserve(o.Pool, len(item), all.perBlock); o.err != nil {
		o.Free()
		return
	}
	held.data.Data = append(held.data.Data, item...)
	held.places[index%all.perBlock] = uint16(len(held.data.Data) / len(item))
}

// reserve makes room for one more item.
func (b *block) reserve(pool *buffer.Pool, itemBytes, most int) error {
	var held []byte
	if b.data != nil {
		held = b.data.Data
	}
	if len(held)+itemBytes <= cap(held) {
		return nil
	}
	larger, err := pool.Get(min(2*len(held)+itemBytes, most*itemBytes))
	if err == nil {
		larger.Data = append(larger.Data[:0], held...)
		b.data.Release()
		b.data = larger
	}
	return err
}

// Get is nil for an item that has not been written.
func (o *Originals) Get(array, index int) []byte {
	if array >= len(o.arrays) || len(o.arrays[array].byNumber) == 0 {
		return nil
	}
	all := &o.arrays[array]
	held := all.byNumber[index/all.perBlock]
	if held == nil || held.places[index%all.perBlock] == 0 {
		return nil
	}
	return held.data.Data[int(held.places[index%all.perBlock]-1)*all.itemBytes:][:all.itemBytes]
}

// Holds reports whether Get may have any item of an array.
func (o *Originals) Holds(array int) bool {
	return array < len(o.arrays) && len(o.arrays[array].byNumber) > 0
}

// Pass says that no item before index will be asked for.
func (o *Originals) Pass(index int) {
	o.passed = max(o.passed, index)
	for i := range o.arrays {
		for all := &o.arrays[i]; all.byNumber != nil && all.freed < index/all.perBlock; all.freed++ {
			if held := all.byNumber[all.freed]; held != nil {
				held.data.Release()
				delete(all.byNumber, all.freed)
			}
		}
	}
}

// Err is set once an item has been lost.
func (o *Originals) Err() error { return o.err }

// Free drops every item.
func (o *Originals) Free() {
	for _, all := range o.arrays {
		for _, held := range all.byNumber {
			held.data.Release()
		}
	}
	o.arrays = nil
}

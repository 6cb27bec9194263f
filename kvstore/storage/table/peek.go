package table

import "slices"

// Peek is one read by an outsider, between the disk's transfers. The zero value has not begun.
type Peek struct {
	fetch Fetch
	begun bool
	// left has the ids whose rows have yet to be copied, and positions says where those go.
	left      []int64
	positions []int
}

// Peek is Read that never waits for the disk, and reports whether it has copied every row. If not, a transfer is running.
// Its rows count as a sweep's, so they push no hot row out of the cache. Each is copied as soon as it is in memory, since
// nothing keeps it there.
func (t *Table) Peek(p *Peek, ids []int64, into []float32) bool {
	if t.tier == nil {
		t.Read(ids, into)
		return true
	}
	if !p.begun {
		p.begun, p.left = true, slices.Clone(ids)
		for position := range ids {
			p.positions = append(p.positions, position)
		}
	}
	// A fetch that ends may have begun long ago. So a second is made for the rows that have left again.
	for tries := 0; ; tries++ {
		t.copyResident(p, into, tries == 2)
		if len(p.left) == 0 || t.Err() != nil {
			return true
		}
		if !t.fetch(&p.fetch, slices.Values([][]int64{p.left}), func(slots []int32) { t.tier.wantAll(slots, bySweep) }) {
			return false
		}
	}
}

// copyResident copies the rows that need no read, or else all of them.
func (t *Table) copyResident(p *Peek, into []float32, all bool) {
	var ids []int64
	var positions []int
	kept := 0
	for i, id := range p.left {
		if all || t.resident(id) {
			ids = append(ids, id)
			positions = append(positions, p.positions[i])
		} else {
			p.left[kept], p.positions[kept] = id, p.positions[i]
			kept++
		}
	}
	p.left, p.positions = p.left[:kept], p.positions[:kept]
	dim := t.spec.Dim
	if len(ids)*dim == len(into) {
		t.Read(ids, into)
		return
	}
	for i, position := range positions {
		t.Read(ids[i:i+1], into[position*dim:][:dim])
	}
}

// resident reports whether an id can be read without the disk.
func (t *Table) resident(id int64) bool {
	if cold := t.rows.cold; cold != nil && cold.known(id) == nil {
		return !cold.departed.mayHave(id)
	}
	slot := t.rows.find(id)
	if slot == none {
		return true
	}
	holder := t.tier
	for holder.cache.find(slot) == none {
		if !holder.inherits(slot) {
			return false
		}
		holder = holder.heritage.parent
	}
	return true
}

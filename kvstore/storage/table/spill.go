package table

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/kvstore/storage/pieces"
)

// spill gives a View the rows of a tier. Those that change before they have been read are first copied to a tier of
// its own, since they can be far more than fit in memory. If that has no room the view fails, and updates go on.
type spill struct {
	from      *tier
	originals *tier // nil until a row has changed
	slots     int
	changed   pieces.Marks
	passed    int // No slot below this will be read.
	failure   error
	fetch     wait
}

// Add implements pieces.Keeper.
func (s *spill) Add(_, slot int, row []byte) {
	if slot < s.passed || s.failure != nil {
		return
	}
	if err := s.prepare(); err != nil {
		s.failure = fmt.Errorf("cannot keep the rows that change during the save: %w", err)
		s.free()
		return
	}
	s.changed.Set(slot)
	copy(s.originals.overwrite(int32(slot)), row)
	s.originals.tidy()
}

// prepare reserves no disk, so the file takes room only where rows have changed.
func (s *spill) prepare() (err error) {
	if s.originals == nil {
		if s.originals, err = newTier(s.from.disk, s.from.format, slacksPerShare*s.from.slack); err != nil {
			return err
		}
		s.changed = pieces.NewMarks(s.slots)
		s.originals.room = s.from.slack
		s.originals.reads.tally = s.from.reads.tally
		s.from.spills = append(s.from.spills, s.originals)
	}
	return s.originals.writes.failure
}

// holder is the tier that has a slot's row as it was.
func (s *spill) holder(slot int) *tier {
	if s.originals != nil && s.changed.Has(slot) {
		return s.originals
	}
	return s.from
}

func (s *spill) row(slot int) []byte { return s.holder(slot).slot(int32(slot)) }

// poll is Table.Fetch for the slots that walk visits.
func (s *spill) poll(walk func(visit func(i, slot int))) bool {
	if !s.fetch.begun() {
		s.from.tidy()
		if s.originals != nil {
			s.originals.tidy()
		}
	}
	return s.fetch.poll(s.from, func() {
		walk(func(_, slot int) { s.holder(slot).want(int32(slot), bySweep) })
		if s.originals != nil {
			s.originals.startReads()
		}
	})
}

// columnBytes has the size of the weights, and of each part of the state that exists.
func (s *spill) columnBytes() []int {
	format := &s.from.format
	bytes := []int{format.weightBytes}
	for which := range len(format.offsets) - 1 {
		if size := format.offsets[which+1] - format.offsets[which]; size > 0 {
			bytes = append(bytes, size)
		}
	}
	return bytes
}

// read copies a row to the i-th place of such columns, each of which has count.
func (s *spill) read(slot, i, count int, columns [][]byte) {
	row := s.row(slot)
	copy(columns[0][i*s.from.format.weightBytes:], s.from.format.weights(row))
	row = row[s.from.format.offsets[0]:]
	for _, column := range columns[1:] {
		size := len(column) / count
		row = row[copy(column[i*size:][:size], row):]
	}
}

// err may be called on nil.
func (s *spill) err() error {
	if s == nil {
		return nil
	}
	return cmp.Or(s.failure, s.from.err(), s.originals.err())
}

func (s *spill) free() {
	if s != nil && s.originals != nil {
		s.from.spills = slices.DeleteFunc(s.from.spills, func(other *tier) bool { return other == s.originals })
		s.originals.free()
		s.originals = nil
	}
}

package table

import (
	"cmp"
	"fmt"
	"slices"
)

// spill gives a View the rows of a tier. Those that change before they have been read are first copied to a tier of
// its own, since they can be far more than fit in memory. If that has no room the view fails, and updates go on.
type spill struct {
	from      *tier
	originals *tier // nil until a row has changed
	slots     int
	count     int // of originals
	passed    int // No slot below this will be read.
	failure   error
	fetch     Fetch
}

// Add implements pieces.Keeper.
func (s *spill) Add(_, slot int, row []byte) {
	if slot < s.passed || s.failure != nil {
		return
	}
	s.count++
	if err := s.reserve(); err != nil {
		s.failure = fmt.Errorf("cannot keep the rows that change during the save: %w", err)
		s.free()
		return
	}
	copy(s.originals.overwrite(int32(slot)), row)
	s.originals.tidy()
}

func (s *spill) reserve() error {
	if s.originals == nil {
		file, err := s.from.disk.Create()
		if err != nil {
			return err
		}
		s.originals = newTier(s.from.disk, file, s.from.format, slacksPerShare*s.from.slack)
		s.originals.room = s.from.slack
		s.originals.reads.tally = s.from.reads.tally
		s.from.spills = append(s.from.spills, s.originals)
	}
	return cmp.Or(s.originals.addresses.reserve(s.slots), s.originals.blocks.reserve(s.count), s.originals.writes.failure)
}

// holder is the tier that has a slot's row as it was.
func (s *spill) holder(slot int) *tier {
	if s.originals != nil && *s.originals.addresses.at(int32(slot)) != nowhere {
		return s.originals
	}
	return s.from
}

// poll is Table.Fetch for the slots that walk visits.
func (s *spill) poll(walk func(visit func(i, slot int))) bool {
	if s.fetch.tally == nil {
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
	bytes := []int{format.weights}
	for which := range len(format.offsets) - 1 {
		if size := format.offsets[which+1] - format.offsets[which]; size > 0 {
			bytes = append(bytes, size)
		}
	}
	return bytes
}

// read copies a row to the i-th place of such columns, each of which has count.
func (s *spill) read(slot, i, count int, columns [][]byte) {
	row := s.holder(slot).slot(int32(slot))
	copy(columns[0][i*s.from.format.weights:], row[:s.from.format.weights])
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

package arena

import "slices"

// extent is a range of a region's file.
type extent struct{ start, bytes int }

func (e extent) end() int { return e.start + e.bytes }

// space lists a file's free extents in order. No two touch.
type space []extent

// take returns the lowest fit, which keeps small the part of the file that neighbors must map.
func (s *space) take(bytes, alignment int) (extent, bool) {
	for i, free := range *s {
		taken := extent{roundUp(free.start, alignment), bytes}
		if taken.end() > free.end() {
			continue
		}
		rest := []extent{{free.start, taken.start - free.start}, {taken.end(), free.end() - taken.end()}}
		*s = slices.Replace(*s, i, i+1, slices.DeleteFunc(rest, func(e extent) bool { return e.bytes == 0 })...)
		return taken, true
	}
	return extent{}, false
}

func (s *space) give(freed extent) {
	first, _ := slices.BinarySearchFunc(*s, freed.start, func(e extent, start int) int { return e.start - start })
	last := first
	if last < len(*s) && (*s)[last].start == freed.end() {
		freed.bytes += (*s)[last].bytes
		last++
	}
	if first > 0 && (*s)[first-1].end() == freed.start {
		first--
		freed = extent{(*s)[first].start, (*s)[first].bytes + freed.bytes}
	}
	*s = slices.Replace(*s, first, last, freed)
}

func roundUp(bytes, alignment int) int { return (bytes + alignment - 1) &^ (alignment - 1) }

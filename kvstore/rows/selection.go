package rows

import "slices"

// End follows the last position of an id.
const End = -1

// Selection is the ids of one call on one key. A position counts through all of them, repeats included.
type Selection struct {
	Distinct
	// Occurrences are by number.
	Occurrences []Occurrence
	// Next is, by position, the following one that has the same id, or End.
	Next []int32

	numbers []int32 // by position
	homes   []int32 // by number
	grouped []int32 // numbers, one part's after another's
	ends    []int   // of each part in grouped
}

// Occurrence says where an id is, and how often.
type Occurrence struct {
	First, Last int32
	Count       uint32
}

// Reset makes room for count positions.
func (s *Selection) Reset(count int) {
	s.Distinct.Reset(count)
	s.numbers = resized(s.numbers, count)[:0]
}

// Append gives ids the next positions.
func (s *Selection) Append(ids []int64) {
	first := len(s.numbers)
	s.numbers = s.numbers[:first+len(ids)]
	s.AddAll(ids, s.numbers[first:])
}

// Room is how many positions its memory can hold.
func (s *Selection) Room() int { return cap(s.numbers) }

// Repeats reports whether any id occurs twice.
func (s *Selection) Repeats() bool { return len(s.IDs) < len(s.numbers) }

func (s *Selection) link() {
	found, next := resized(s.Occurrences, len(s.IDs)), resized(s.Next, len(s.numbers))
	for number := range found {
		found[number] = Occurrence{First: End}
	}
	for position, number := range slices.Backward(s.numbers) {
		later := found[number]
		next[position] = later.First
		found[number] = Occurrence{First: int32(position), Last: max(later.Last, int32(position)), Count: later.Count + 1}
	}
	s.Occurrences, s.Next = found, next
}

// Split follows the last Append. It deals the distinct ids among parts, and fills in Occurrences and Next.
func (s *Selection) Split(parts int, partOf func(id int64) int) {
	s.link()
	s.homes, s.grouped, s.ends = resized(s.homes, len(s.IDs)), resized(s.grouped, len(s.IDs)), resized(s.ends, parts)
	if parts == 1 {
		for number := range s.grouped {
			s.grouped[number] = int32(number)
		}
		s.ends[0] = len(s.IDs)
		return
	}
	clear(s.ends)
	for number, id := range s.IDs {
		home := partOf(id)
		s.homes[number] = int32(home)
		s.ends[home]++
	}
	start := 0
	for part, count := range s.ends {
		s.ends[part], start = start, start+count
	}
	for number, home := range s.homes {
		s.grouped[s.ends[home]] = int32(number)
		s.ends[home]++
	}
}

// Part lists the numbers of a part's ids, after Split.
func (s *Selection) Part(part int) []int32 {
	if part == 0 {
		return s.grouped[:s.ends[0]]
	}
	return s.grouped[s.ends[part-1]:s.ends[part]]
}

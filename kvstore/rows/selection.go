package rows

// End follows the last position of an id.
const End = -1

// Selection is the ids of one call on one key. A position counts through all of them, repeats included.
type Selection struct {
	Distinct
	// Occurrences are by number.
	Occurrences []Occurrence
	// Next is, by position, the following one that has the same id, or End.
	Next []int32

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
	s.Occurrences, s.Next = s.Occurrences[:0], resized(s.Next, count)[:0]
}

// Append gives ids the next positions.
func (s *Selection) Append(ids []int64) {
	for _, id := range ids {
		position := int32(len(s.Next))
		s.Next = append(s.Next, End)
		number, added := s.Add(id)
		if added {
			s.Occurrences = append(s.Occurrences, Occurrence{position, position, 1})
			continue
		}
		seen := &s.Occurrences[number]
		s.Next[seen.Last], seen.Last = position, position
		seen.Count++
	}
}

// Repeats reports whether any id occurs twice.
func (s *Selection) Repeats() bool { return len(s.IDs) < len(s.Next) }

// Split deals the distinct ids among parts.
func (s *Selection) Split(parts int, partOf func(id int64) int) {
	s.homes, s.grouped, s.ends = resized(s.homes, len(s.IDs)), resized(s.grouped, len(s.IDs)), resized(s.ends, parts)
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

package rows

import (
	"math/rand/v2"
	"reflect"
	"testing"
)

func TestASelectionFindsEveryPositionOfEveryIDInItsPart(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var s Selection
	for range 200 {
		ids, parts := make([]int64, random.IntN(60)), 1+random.IntN(4)
		want, got := map[int64][]int32{}, map[int64][]int32{}
		for position := range ids {
			ids[position] = random.Int64N(20) << 40
			want[ids[position]] = append(want[ids[position]], int32(position))
		}
		partOf := func(id int64) int { return int(id>>40) % parts }
		s.Reset(len(ids))
		s.Append(ids[:len(ids)/3])
		s.Append(ids[len(ids)/3:])
		s.Split(parts, partOf)
		for part := range parts {
			for _, number := range s.Part(part) {
				for at := s.Occurrences[number].First; at != End && partOf(s.IDs[number]) == part; at = s.Next[at] {
					got[s.IDs[number]] = append(got[s.IDs[number]], at)
				}
			}
		}
		if !reflect.DeepEqual(got, want) || s.Repeats() != (len(want) < len(ids)) {
			t.Fatalf("ids %v are at %v", ids, got)
		}
	}
}

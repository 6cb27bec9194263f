package ids

import (
	"encoding/binary"
	"encoding/json"
	"math/rand/v2"
	"slices"
	"testing"
)

func stride(first, step, count int) (list List) {
	for i := range count {
		list = append(list, first+i*step)
	}
	return list
}

func TestListsComeBackAndKeepToTheirSizes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	check := func(list List, mostBytes int) {
		t.Helper()
		var back List
		text, _ := json.Marshal(list)
		if err := json.Unmarshal(text, &back); err != nil || !slices.Equal(back, list) {
			t.Fatalf("%s came back as %v: %v", text, back, err)
		}
		if bytes := len(list.Append(nil)); bytes > mostBytes {
			t.Fatalf("%d IDs take %d bytes, over %d", len(list), bytes, mostBytes)
		}
	}
	for _, list := range []List{nil, stride(0, 1, Limit), stride(Limit-1, -1, Limit), stride(40000, 8, 3000)} {
		check(list, 9)
	}
	check(random.Perm(Limit), 3*Limit)
	for range 1000 {
		var list List
		for range random.IntN(6) {
			list = append(list, stride(100+random.IntN(Limit-200), random.IntN(9)-4, random.IntN(5))...)
		}
		check(list, 3*len(list))
	}
}

func TestBadBytesAreRefused(t *testing.T) {
	run := func(step int64, count uint64) []byte {
		return binary.AppendUvarint(binary.AppendVarint(nil, step<<1|1), count)
	}
	for _, encoded := range [][]byte{{0x80}, run(1, 2)[:1], run(-1, 2), run(1, Limit), run(0, Limit+1), run(1<<61, 8), run(0, 1<<63)} {
		if list, err := Parse(encoded); err == nil {
			t.Errorf("%x gave %d IDs", encoded, len(list))
		}
	}
}

package versions

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
)

func randomBytes(random *rand.Rand, count int) []byte {
	data := make([]byte, count)
	for i := range data {
		data[i] = byte(random.Uint32())
	}
	return data
}

func TestADeltaRestoresAnyChange(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		before := randomBytes(random, random.IntN(300))
		after := slices.Clone(before)
		for range random.IntN(len(before) + 1) {
			after[random.IntN(len(after))]++
		}
		limit := random.IntN(2*len(before) + 1)
		delta, fits := Diff(nil, before, after, limit)
		if !fits {
			if whole, _ := Diff(nil, before, after, 1<<20); len(whole) <= limit {
				t.Fatalf("a delta of %d bytes did not fit %d", len(whole), limit)
			}
			continue
		}
		if err := Patch(before, delta); err != nil || !bytes.Equal(before, after) || len(delta) > limit {
			t.Fatalf("the delta %v, limited to %d, gave %v and %v for %v", delta, limit, err, before, after)
		}
	}
}

func TestOnePercentOf16BitWeightsTakesUnderTwoPercent(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	before := randomBytes(random, BlockBytes)
	after := slices.Clone(before)
	for _, weight := range random.Perm(BlockBytes / 2)[:BlockBytes/200] {
		binary.LittleEndian.PutUint16(after[2*weight:], ^binary.LittleEndian.Uint16(after[2*weight:]))
	}
	if delta, fits := Diff(nil, before, after, BlockBytes/50); !fits {
		t.Errorf("it passed %d bytes", len(delta))
	}
}

func FuzzPatch(f *testing.F) {
	f.Add([]byte{3, 1, 1, 2, 3, 4, 5})
	f.Add(binary.AppendUvarint(nil, 1<<64-1))
	f.Fuzz(func(t *testing.T, delta []byte) {
		memory := make([]byte, 40)
		_ = Patch(memory[:32], delta)
		if !bytes.Equal(memory[32:], make([]byte, 8)) {
			t.Error("it wrote past the block")
		}
	})
}

func TestAnImageIsItsArraysEndToEndWithTiedOnesOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(5, 6))
	var arrays []Array
	var expected []byte
	copied := new(Image)
	for i, size := range []int{3, 0, BlockBytes - 3, 2*BlockBytes + 1, 1, 0, 70, BlockBytes} {
		arrays = append(arrays, Array{Name: fmt.Sprint(i), Type: "uint8", Shape: []int64{int64(size)}, Data: randomBytes(random, size)})
		expected = append(expected, arrays[i].Data...)
		copied.Append(make([]byte, size))
	}
	sorted, err := Sorted(append([]Array{{Name: "tied", Type: "uint8", Data: arrays[3].Data}}, arrays...))
	if err != nil {
		t.Fatal(err)
	}
	manifest, image := Lay(sorted)
	if tied := manifest[len(arrays)]; tied.Offset != manifest[3].Offset || image.Bytes() != int64(len(expected)) {
		t.Fatalf("the tied array is at %d, in %d bytes", tied.Offset, image.Bytes())
	}
	var read []byte
	for block := range Blocks(image.Bytes()) {
		copied.Write(block, image.Read(block, nil))
		read = append(read, copied.Read(block, nil)...)
	}
	if !bytes.Equal(read, expected) {
		t.Error("the blocks are not the arrays' bytes")
	}
	encoded, _ := manifest.Encode()
	if parsed, err := ParseManifest(encoded); err != nil || !reflect.DeepEqual(parsed, manifest) {
		t.Errorf("the manifest came back as %v, %v", parsed, err)
	}
	if _, err := Sorted(append(arrays, arrays[0])); err == nil {
		t.Error("a name was taken twice")
	}
}

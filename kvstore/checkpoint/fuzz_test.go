package checkpoint

import (
	"bytes"
	"encoding/binary"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// These work in memory, so they try far more inputs than FuzzOpen.

func FuzzManifest(f *testing.F) {
	f.Add(unseal(saved(f).read(f, manifestName)))
	f.Fuzz(func(t *testing.T, body []byte) {
		decoded, err := decodeManifest(seal(slices.Clone(body)))
		if err != nil {
			return
		}
		for _, name := range decoded.names() {
			if name != filepath.Base(name) {
				t.Fatalf("%q is outside the checkpoint's folder", name)
			}
		}
	})
}

func FuzzSafetensorsHeader(f *testing.F) {
	entries := []entry{{name: "a", spec: spec(tensor.Float32, 2, 3)}, {name: "b", spec: spec(tensor.Int8, 8)}}
	const dataBytes = 32
	seed, _ := encodeHeader(pointersTo(entries))
	f.Add(seed[lengthBytes:], int64(0))
	f.Fuzz(func(t *testing.T, text []byte, overstated int64) {
		file := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(int64(len(text))+overstated)), text, make([]byte, dataBytes))
		header, start, err := readHeader(bytes.NewReader(file), int64(len(file)))
		wanted := map[string]*entry{"a": &entries[0], "b": &entries[1]}
		if err == nil {
			_, err = matchHeader(header, wanted, int64(len(file))-start)
		}
		if err != nil || len(wanted) > 0 {
			return
		}
		a, b := header["a"].Offsets, header["b"].Offsets
		if min(a[0], b[0]) != 0 || start+max(a[1], b[1]) != int64(len(file)) || a[1] != b[0] && b[1] != a[0] {
			t.Fatalf("tensors at %v and %v do not tile the file", a, b)
		}
	})
}

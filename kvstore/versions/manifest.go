package versions

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"sort"
	"unicode/utf8"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/status"
)

// The limits of a version.
const (
	MaxBytes         = 1 << 42
	MaxArrays        = 1 << 20
	MaxNameBytes     = 1024
	MaxManifestBytes = 256 << 20
)

// Array is a caller's. Type is any name for its elements, such as "bfloat16", since only bytes are moved.
type Array struct {
	Name, Type string
	Shape      []int64
	Data       []byte
}

// Memory is equal for tied arrays.
func (a Array) Memory() [2]uintptr {
	return [2]uintptr{uintptr(unsafe.Pointer(unsafe.SliceData(a.Data))), uintptr(len(a.Data))}
}

// Entry describes one array of a version. Tied arrays have the same Offset.
type Entry struct {
	Name   string  `json:"name"`
	Type   string  `json:"dtype"`
	Shape  []int64 `json:"shape"`
	Offset int64   `json:"offset"`
	Bytes  int64   `json:"bytes"`
	// Fingerprint lets a reader whose arrays are tied see whether the version's are equal.
	Fingerprint Fingerprint `json:"fingerprint"`
}

func (e Entry) String() string { return fmt.Sprintf("%s %v", e.Type, e.Shape) }

// Manifest lists a version's arrays, in the order of their names.
type Manifest []Entry

// Sorted checks a caller's arrays, and returns them in the order of their names.
func Sorted(arrays []Array) ([]Array, error) {
	if len(arrays) > MaxArrays {
		return nil, status.Errorf(status.Argument, "%d arrays are over a version's limit of %d", len(arrays), MaxArrays)
	}
	sorted := slices.SortedFunc(slices.Values(arrays), func(a, b Array) int { return cmp.Compare(a.Name, b.Name) })
	for i, array := range sorted {
		switch {
		case max(len(array.Name), len(array.Type)) > MaxNameBytes || !utf8.ValidString(array.Name) || !utf8.ValidString(array.Type):
			return nil, status.Errorf(status.Argument, "the name or dtype of array %.60q is not UTF-8 of at most %d bytes", array.Name, MaxNameBytes)
		case i > 0 && array.Name == sorted[i-1].Name:
			return nil, status.Errorf(status.Argument, "two arrays are named %q", array.Name)
		}
	}
	return sorted, nil
}

// Lay gives sorted arrays their places, and reads each once for its fingerprint.
func Lay(sorted []Array) (manifest Manifest, image *Image) {
	manifest, image = make(Manifest, 0, len(sorted)), new(Image)
	laid := map[[2]uintptr]Entry{}
	for _, array := range sorted {
		entry, tied := laid[array.Memory()]
		if !tied {
			entry = Entry{Offset: image.Bytes(), Bytes: int64(len(array.Data)), Fingerprint: FingerprintOf(array.Data)}
			laid[array.Memory()] = entry
			image.Append(array.Data)
		}
		entry.Name, entry.Type, entry.Shape = array.Name, array.Type, append([]int64{}, array.Shape...)
		manifest = append(manifest, entry)
	}
	return manifest, image
}

// Encode gives the bytes of the manifest's blocks.
func (m Manifest) Encode() ([]byte, error) {
	encoded, _ := json.Marshal(m) // plain data
	if len(encoded) > MaxManifestBytes {
		return nil, status.Errorf(status.Argument, "the arrays' names and shapes take %d bytes, and the limit is %d", len(encoded), MaxManifestBytes)
	}
	return encoded, nil
}

// ParseManifest undoes Encode.
func ParseManifest(encoded []byte) (m Manifest, err error) {
	if err := json.Unmarshal(encoded, &m); err != nil {
		return nil, status.Errorf(status.Internal, "a version's manifest cannot be read: %v", err)
	}
	return m, nil
}

// Image is a version's bytes, where they lie in a caller's arrays. Different blocks may be used at once.
type Image struct {
	spans [][]byte
	ends  []int64
}

// Append adds the next array.
func (m *Image) Append(data []byte) {
	if len(data) > 0 {
		m.ends = append(m.ends, m.Bytes()+int64(len(data)))
		m.spans = append(m.spans, data)
	}
}

// Bytes is its size.
func (m *Image) Bytes() int64 {
	if len(m.ends) == 0 {
		return 0
	}
	return m.ends[len(m.ends)-1]
}

// each visits the parts of a block in order, with the block's size.
func (m *Image) each(block int, visit func(part []byte, size int)) {
	at := int64(block) * BlockBytes
	end := min(at+BlockBytes, m.Bytes())
	size := int(end - at)
	for i := sort.Search(len(m.ends), func(i int) bool { return m.ends[i] > at }); at < end; i++ {
		start, last := m.ends[i]-int64(len(m.spans[i])), min(end, m.ends[i])
		visit(m.spans[i][at-start:last-start], size)
		at = last
	}
}

// Read gives a block: the caller's own memory if it lies in one array, and otherwise a copy in scratch.
func (m *Image) Read(block int, scratch []byte) []byte {
	data := scratch[:0]
	m.each(block, func(part []byte, size int) {
		if len(part) == size {
			data = part[:size:size]
		} else {
			data = append(slices.Grow(data, size-len(data)), part...)
		}
	})
	return data
}

// Write stores a block. It copies nothing if data is what Read gave in place.
func (m *Image) Write(block int, data []byte) {
	m.each(block, func(part []byte, _ int) {
		if &part[0] != &data[0] {
			copy(part, data)
		}
		data = data[len(part):]
	})
}

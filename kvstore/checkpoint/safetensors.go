package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// A safetensors file is the length of a JSON header, the header, and the tensors with no gaps.
const (
	lengthBytes    = 8
	maxHeaderBytes = 100_000_000 // other readers refuse more
	metadataName   = "__metadata__"
)

var dtypeNames = map[tensor.DType]string{
	tensor.Float32: "F32", tensor.Float64: "F64", tensor.Float16: "F16", tensor.BFloat16: "BF16",
	tensor.Int8: "I8", tensor.Uint8: "U8", tensor.Int16: "I16", tensor.Int32: "I32", tensor.Int64: "I64",
	tensor.Bool: "BOOL",
}

// shapeOf is never nil, which JSON would write as null.
func shapeOf(spec tensor.Spec) []int64 { return append([]int64{}, spec.Shape...) }

// entry is one plane of one key, as a tensor in a file.
type entry struct {
	key   int
	plane string
	name  string
	spec  tensor.Spec
}

func (e *entry) bytes() int64 { return int64(e.spec.Bytes()) }

type headerRecord struct {
	DType   string   `json:"dtype"`
	Shape   []int64  `json:"shape"`
	Offsets [2]int64 `json:"data_offsets"`
}

// nameTensors gives every key a distinct name. Strings choose first, so that a key gives up its
// natural name only if safetensors cannot hold it, or if it is 3 and there is also a "3".
func nameTensors(keys []Key) []string {
	names, taken := make([]string, len(keys)), map[string]bool{metadataName: true}
	var others []int
	for i, key := range keys {
		if key.Named && utf8.ValidString(key.Name) && !taken[key.Name] {
			names[i], taken[key.Name] = key.Name, true
		} else {
			others = append(others, i)
		}
	}
	for _, i := range others {
		natural := keys[i].label()
		if keys[i].Named {
			natural = strings.ToValidUTF8(keys[i].Name, "\uFFFD")
		}
		names[i] = claim(natural, taken)
	}
	return names
}

// nameIDs names the tables' ids, which choose after every key.
func nameIDs(keys []Key, tensorNames []string) []string {
	names, taken := make([]string, len(keys)), map[string]bool{}
	for _, name := range tensorNames {
		taken[name] = true
	}
	for i := range keys {
		if keys[i].Table != nil {
			names[i] = claim(tensorNames[i]+"/"+IDs, taken)
		}
	}
	return names
}

// claim takes the first free name of natural, natural#1, natural#2 and so on.
func claim(natural string, taken map[string]bool) string {
	name := natural
	for n := 1; taken[name]; n++ {
		name = fmt.Sprintf("%s#%d", natural, n)
	}
	taken[name] = true
	return name
}

// entries lists what each file holds. Wider types come first, which aligns every tensor for
// readers that map the file. State names cannot collide, as no plane's name has a slash, and nor has feedback's.
func (c *catalog) entries() (files [fileCount][]entry) {
	for i := range c.Keys {
		for _, plane := range c.Keys[i].allPlanes() {
			kind, name := stateFile, c.tensorNames[i]+"/"+plane
			switch plane {
			case Value:
				kind, name = weightsFile, c.tensorNames[i]
			case IDs:
				kind, name = weightsFile, c.idsNames[i]
			}
			files[kind] = append(files[kind], entry{i, plane, name, c.Keys[i].planeSpec(plane)})
		}
	}
	files[stateFile] = append(files[stateFile], c.Compression.entries()...)
	for _, entries := range files {
		slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(b.spec.DType.Size(), a.spec.DType.Size()) })
	}
	return files
}

// encodeHeader returns all that comes before the first tensor.
func encodeHeader(entries []entry) ([]byte, error) {
	// Some model loaders insist on this metadata.
	header := map[string]any{metadataName: map[string]string{"format": "pt"}}
	var offset int64
	for _, entry := range entries {
		end := offset + entry.bytes()
		header[entry.name] = headerRecord{dtypeNames[entry.spec.DType], shapeOf(entry.spec), [2]int64{offset, end}}
		offset = end
	}
	text, err := json.Marshal(header)
	if err != nil {
		return nil, err
	}
	text = append(text, bytes.Repeat([]byte(" "), -len(text)&(lengthBytes-1))...)
	if len(text) > maxHeaderBytes {
		return nil, fmt.Errorf("the keys' names take %d bytes; safetensors allows %d", len(text), maxHeaderBytes)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...), nil
}

// readHeader returns the header's records, and the offset of the first tensor.
func readHeader(file io.ReaderAt, fileBytes int64) (map[string]headerRecord, int64, error) {
	var prefix [lengthBytes]byte
	if _, err := file.ReadAt(prefix[:], 0); err != nil {
		return nil, 0, fmt.Errorf("it has no safetensors header: %w", err)
	}
	length := binary.LittleEndian.Uint64(prefix[:])
	if length > uint64(min(maxHeaderBytes, fileBytes-lengthBytes)) {
		return nil, 0, fmt.Errorf("its safetensors header claims %d bytes", length)
	}
	text := make([]byte, length)
	if _, err := file.ReadAt(text, lengthBytes); err != nil {
		return nil, 0, err
	}
	var header map[string]headerRecord
	if err := json.Unmarshal(text, &header); err != nil {
		return nil, 0, fmt.Errorf("its safetensors header is malformed: %w", err)
	}
	delete(header, metadataName)
	return header, lengthBytes + int64(length), nil
}

// matchHeader checks that exactly these entries fill dataBytes, and sorts them into file order.
func matchHeader(header map[string]headerRecord, entries []entry, dataBytes int64) error {
	for _, entry := range entries {
		record, found := header[entry.name]
		if !found {
			return fmt.Errorf("it lacks the tensor %q", entry.name)
		}
		if record.DType != dtypeNames[entry.spec.DType] || !slices.Equal(record.Shape, entry.spec.Shape) {
			return fmt.Errorf("its tensor %q is not %v, as the manifest says", entry.name, entry.spec)
		}
	}
	if len(header) != len(entries) {
		return fmt.Errorf("it has %d tensors, and the manifest lists %d", len(header), len(entries))
	}
	slices.SortStableFunc(entries, func(a, b entry) int {
		first, second := header[a.name].Offsets, header[b.name].Offsets
		return slices.Compare(first[:], second[:])
	})
	var offset int64
	for _, entry := range entries {
		end := offset + entry.bytes()
		if end > dataBytes || header[entry.name].Offsets != [2]int64{offset, end} {
			return fmt.Errorf("its tensor %q has the wrong offsets", entry.name)
		}
		offset = end
	}
	if offset != dataBytes {
		return errors.New("it has bytes after its last tensor")
	}
	return nil
}

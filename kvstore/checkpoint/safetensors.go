package checkpoint

import (
	"bytes"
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

// headerRoom is where a writer begins another file. Only a test changes it.
var headerRoom = maxHeaderBytes

var dtypeNames = map[tensor.DType]string{
	tensor.Float32: "F32", tensor.Float64: "F64", tensor.Float16: "F16", tensor.BFloat16: "BF16",
	tensor.Int8: "I8", tensor.Uint8: "U8", tensor.Int16: "I16", tensor.Int32: "I32", tensor.Int64: "I64",
	tensor.Bool: "BOOL",
}

// shapeOf is never nil, which JSON would write as null.
func shapeOf(spec tensor.Spec) []int64 { return append([]int64{}, spec.Shape...) }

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
		natural := keys[i].Label()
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

// encodeHeader returns all that comes before the first tensor, for a file of as many of the entries as a header can name.
func encodeHeader(entries []*entry) (header []byte, count int) {
	// Some model loaders insist on this metadata.
	header = append(make([]byte, lengthBytes), `{"`+metadataName+`":{"format":"pt"}`...)
	for offset := int64(0); count < len(entries); count++ {
		next := entries[count]
		// Neither can fail.
		name, _ := json.Marshal(next.name)
		record, _ := json.Marshal(headerRecord{dtypeNames[next.spec.DType], shapeOf(next.spec), [2]int64{offset, offset + next.bytes()}})
		if count > 0 && len(header)-lengthBytes+len(name)+len(record)+len(",:}") > headerRoom {
			break
		}
		header = append(append(append(append(header, ','), name...), ':'), record...)
		offset += next.bytes()
	}
	header = append(header, '}')
	header = append(header, bytes.Repeat([]byte(" "), -len(header)&(lengthBytes-1))...)
	binary.LittleEndian.PutUint64(header, uint64(len(header)-lengthBytes))
	return header, count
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

// matchHeader takes the header's tensors out of wanted, checks that they fill dataBytes, and returns them in file order.
func matchHeader(header map[string]headerRecord, wanted map[string]*entry, dataBytes int64) ([]*entry, error) {
	type placed struct {
		*entry
		offsets [2]int64
	}
	all := make([]placed, 0, len(header))
	for name, record := range header {
		found := wanted[name]
		if found == nil {
			return nil, fmt.Errorf("it has the tensor %q, which no key has", name)
		}
		if record.DType != dtypeNames[found.spec.DType] || !slices.Equal(record.Shape, found.spec.Shape) {
			return nil, fmt.Errorf("its tensor %q is not %v, as its key says", name, found.spec)
		}
		delete(wanted, name)
		all = append(all, placed{found, record.Offsets})
	}
	slices.SortFunc(all, func(a, b placed) int { return slices.Compare(a.offsets[:], b.offsets[:]) })
	entries, offset := make([]*entry, len(all)), int64(0)
	for i, next := range all {
		end := offset + next.bytes()
		if end > dataBytes || next.offsets != [2]int64{offset, end} {
			return nil, fmt.Errorf("its tensor %q has the wrong offsets", next.name)
		}
		entries[i], offset = next.entry, end
	}
	if offset != dataBytes {
		return nil, errors.New("it has bytes after its last tensor")
	}
	return entries, nil
}

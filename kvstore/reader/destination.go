package reader

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// checkOverlaps allows arrays that are tied, and refuses those that share only a part of their memory.
func checkOverlaps(arrays []versions.Array) error {
	byAddress := slices.DeleteFunc(slices.Clone(arrays), func(array versions.Array) bool { return len(array.Data) == 0 })
	slices.SortStableFunc(byAddress, func(a, b versions.Array) int { return cmp.Compare(a.Memory()[0], b.Memory()[0]) })
	for i := 1; i < len(byAddress); i++ {
		before, next := byAddress[i-1].Memory(), byAddress[i].Memory()
		if before != next && before[0]+before[1] > next[0] {
			return status.Errorf(status.Argument, "arrays %q and %q share a part of their memory; a fetch needs arrays that share all of it or none",
				byAddress[i-1].Name, byAddress[i].Name)
		}
	}
	return nil
}

// mostNamed bounds the mismatches of each kind that an error names.
const mostNamed = 5

// mismatches are those of one kind.
type mismatches struct {
	named []string
	count int
}

func (m *mismatches) add(format string, arguments ...any) {
	m.count++
	if m.count <= mostNamed {
		m.named = append(m.named, fmt.Sprintf(format, arguments...))
	}
}

func (m *mismatches) appendTo(report []string, kind string) []string {
	switch {
	case m.count == 0:
		return report
	case m.count > mostNamed:
		return append(report, fmt.Sprintf("%s: %s, and %d more", kind, strings.Join(m.named, ", "), m.count-mostNamed))
	}
	return append(report, kind+": "+strings.Join(m.named, ", "))
}

// checkMatch names the ways in which sorted arrays cannot hold a version.
func checkMatch(arrays []versions.Array, manifest versions.Manifest, number int64) error {
	var missing, extra, unlike, untied mismatches
	firstIn := map[[2]uintptr]versions.Entry{}
	for len(arrays)+len(manifest) > 0 {
		if len(manifest) == 0 || len(arrays) > 0 && arrays[0].Name < manifest[0].Name {
			extra.add("%q", arrays[0].Name)
			arrays = arrays[1:]
			continue
		}
		entry := manifest[0]
		manifest = manifest[1:]
		if len(arrays) == 0 || entry.Name < arrays[0].Name {
			missing.add("%q", entry.Name)
			continue
		}
		array := arrays[0]
		arrays = arrays[1:]
		first, tied := firstIn[array.Memory()]
		switch {
		case array.Type != entry.Type || !slices.Equal(array.Shape, entry.Shape):
			unlike.add("%q is %s %v here and %v there", array.Name, array.Type, array.Shape, entry)
		case int64(len(array.Data)) != entry.Bytes:
			unlike.add("%q has %d bytes here and %d there", array.Name, len(array.Data), entry.Bytes)
		case !tied:
			firstIn[array.Memory()] = entry
		case first.Fingerprint != entry.Fingerprint:
			untied.add("%q and %q", first.Name, entry.Name)
		}
	}
	report := missing.appendTo(nil, "missing here")
	report = extra.appendTo(report, "not in the version")
	report = unlike.appendTo(report, "of another dtype or shape")
	report = untied.appendTo(report, "tied here but different in the version")
	if len(report) == 0 {
		return nil
	}
	return status.Errorf(status.Mismatch, "the arrays do not match version %d; %s", number, strings.Join(report, "; "))
}

// destination is the memory that a run of a version's blocks goes to. No byte of it is in two blocks that are fetched.
type destination struct {
	image versions.Image
	// first is the version's number for the image's block 0.
	first int
	// repeats are runs of blocks, in order, that lie in memory which earlier blocks fill with the same bytes.
	repeats [][2]int
	// copies are for arrays that only the version has tied.
	copies []struct{ to, from []byte }
}

func (d *destination) blocks() int { return versions.Blocks(d.image.Bytes()) }

func (d *destination) isRepeat(block int) bool {
	i, _ := slices.BinarySearchFunc(d.repeats, block, func(run [2]int, block int) int { return cmp.Compare(run[1]-1, block) })
	return i < len(d.repeats) && d.repeats[i][0] <= block
}

// place lays out arrays that have passed checkMatch.
func place(arrays []versions.Array, manifest versions.Manifest, head versions.Head) (*destination, error) {
	d := new(destination)
	filled, byOffset := map[[2]uintptr]bool{}, map[int64][]byte{}
	for i, entry := range manifest {
		array := arrays[i]
		earlier, tiedThere := byOffset[entry.Offset]
		switch {
		case entry.Bytes == 0 || tiedThere && filled[array.Memory()]:
			continue
		case tiedThere && len(earlier) == len(array.Data):
			d.copies = append(d.copies, struct{ to, from []byte }{array.Data, earlier})
		case entry.Offset != d.image.Bytes():
			return nil, wire.Malformed("the manifest of version %d gives array %q no place of its own", head.Number, entry.Name)
		case filled[array.Memory()]:
			d.appendRepeat(array.Data)
		default:
			d.image.Append(array.Data)
		}
		filled[array.Memory()] = true
		if !tiedThere {
			byOffset[entry.Offset] = array.Data
		}
	}
	if d.image.Bytes() != head.Bytes {
		return nil, wire.Malformed("version %d has %d bytes, and its manifest lists %d", head.Number, head.Bytes, d.image.Bytes())
	}
	return d, nil
}

// appendRepeat adds an array that only the caller has tied. Its ends share blocks with other arrays, so copies stand in for them.
func (d *destination) appendRepeat(data []byte) {
	head := min(len(data), int(int64(d.blocks())*versions.BlockBytes-d.image.Bytes()))
	whole := (len(data) - head) / versions.BlockBytes
	tail := head + whole*versions.BlockBytes
	d.image.Append(slices.Clone(data[:head]))
	if whole > 0 {
		d.repeats = append(d.repeats, [2]int{d.blocks(), d.blocks() + whole})
	}
	d.image.Append(data[head:tail])
	d.image.Append(slices.Clone(data[tail:]))
}

// copyTied is the last step, once every block is in place. A copy's source is filled by blocks, or by an earlier copy.
func (d *destination) copyTied() {
	for _, each := range d.copies {
		copy(each.to, each.from)
	}
}

package checkpoint

import (
	"cmp"
	"slices"
	"sort"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// entry is one plane of one key, as a tensor in a file of some kind.
type entry struct {
	key   int
	plane string
	kind  string
	name  string
	spec  tensor.Spec

	// Its file is out in a Draft, and in in a Reader, which also knows its sum.
	out    *output
	in     *dataFile
	offset int64
	sum    uint32
}

func (e *entry) bytes() int64 { return int64(e.spec.Bytes()) }

// entryList is in the order of its keys.
type entryList []entry

// entries lists what the files hold. State names cannot collide, as no plane's name has a slash, and nor has feedback's.
// All of a delta counts as state, since it is no key's weights.
func (c *catalog) entries() entryList {
	all := c.Compression.entries()
	slices.Reverse(all) // Their keys are negative.
	planes := 0
	for i := range c.Keys {
		planes += len(c.Keys[i].Planes)
	}
	all = slices.Grow(all, planes)
	for i := range c.Keys {
		key := &c.Keys[i]
		for _, plane := range key.allPlanes() {
			next := entry{key: i, plane: plane, kind: weightsRole, spec: key.PlaneSpec(plane)}
			switch {
			case key.Delta != nil && next.bytes() == 0:
				continue
			case key.Delta == nil && plane == Value:
				next.name = c.tensorNames[i]
			case key.Delta == nil && plane == IDs:
				next.name = c.idsNames[i]
			default:
				next.kind, next.name = stateRole, c.tensorNames[i]+"/"+plane
			}
			all = append(all, next)
		}
	}
	return all
}

func (l entryList) find(key int, plane string) *entry {
	for i := sort.Search(len(l), func(i int) bool { return l[i].key >= key }); i < len(l) && l[i].key == key; i++ {
		if l[i].plane == plane {
			return &l[i]
		}
	}
	return nil
}

func (l entryList) moveFeedback(kind string) {
	for i := 0; i < len(l) && l[i].kind == feedbackRole; i++ {
		l[i].kind = kind
	}
}

// inFileOrder has wider types first, which aligns every tensor for readers that map the file.
func (l entryList) inFileOrder(kind string) []*entry {
	entries := slices.DeleteFunc(pointersTo(l), func(e *entry) bool { return e.kind != kind })
	slices.SortFunc(entries, func(a, b *entry) int {
		return cmp.Or(cmp.Compare(b.spec.DType.Size(), a.spec.DType.Size()), cmp.Compare(a.key, b.key), cmp.Compare(a.plane, b.plane))
	})
	return entries
}

func pointersTo(entries []entry) []*entry {
	pointers := make([]*entry, len(entries))
	for i := range entries {
		pointers[i] = &entries[i]
	}
	return pointers
}

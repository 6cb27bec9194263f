package checkpoint

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
)

// RemovedIDs is the int64 plane of a table's delta that lists the rows and candidates which have gone.
const RemovedIDs = "removed_ids"

// Delta says that a save has only what has changed of a key since the save before. Its planes then have so many entries.
type Delta struct {
	Rows int64 `json:"rows"`
	// The rest is for a table. Rounds is how much older all its other rows and candidates have grown.
	Candidates int64 `json:"candidates,omitempty"`
	Removed    int64 `json:"removed,omitempty"`
	Rounds     int64 `json:"rounds,omitempty"`
}

func (d *Delta) check(of *Key) error {
	const mostRounds = 1 << 56 // so that a chain's sum cannot overflow
	switch {
	case d == nil:
		return nil
	case min(d.Rows, d.Candidates, d.Removed, d.Rounds) < 0 || d.Rounds > mostRounds || indexSpec(d.Removed).Check() != nil:
	case of.Table == nil && *d != Delta{Rows: d.Rows}:
	case of.Table != nil && d.Candidates > of.Table.Candidates:
	case d.Rows > 0 && (len(of.Spec.Shape) != 2 || d.Rows > of.Spec.Shape[0] || of.Spec.Elements() == 0):
	default:
		return nil
	}
	return errors.New("its delta's counts are out of range")
}

// follows reports whether the key's delta fits the key as it was.
func (k *Key) follows(before *Key) bool {
	sameForm := k.Table == nil && before.Table == nil && k.Spec.Equal(before.Spec) ||
		k.Table != nil && before.Table != nil && k.Spec.DType == before.Spec.DType && k.Spec.Shape[1] == before.Spec.Shape[1]
	return sameForm && k.StateClass == before.StateClass && slices.Equal(k.Planes, before.Planes)
}

// Version is what one save has of a key.
type Version struct {
	*Key
	layer *layer
	index int
}

// Plane reads one of the version's own planes.
func (v Version) Plane(name string) *Plane { return &Plane{entry: v.layer.entries.find(v.index, name)} }

// History has the last save that wrote a key of Contents whole, and then each delta since.
func (r *Reader) History(key int) (versions []Version) {
	for _, held := range slices.Backward(r.layers) {
		versions = append(versions, Version{&held.keys[key], held, key})
		if held.keys[key].Delta == nil {
			break
		}
		key = held.earlier[key]
	}
	slices.Reverse(versions)
	return versions
}

// Feedback reads all of a holder's planes, end to end.
func (r *Reader) Feedback(holder int) *Plane {
	return &Plane{entry: r.layers[len(r.layers)-1].entries.find(feedbackPlane(holder))}
}

// Dense reads a plane of a dense key of Contents, with its deltas applied.
func (r *Reader) Dense(key int, plane string) io.Reader {
	const patchBufferBytes = 64 << 10
	history := r.History(key)
	var in io.Reader = history[0].Plane(plane)
	for _, version := range history[1:] {
		if rows := version.Delta.Rows; rows > 0 {
			data := version.Plane(plane)
			in = &patch{
				under: in, of: version, left: rows, rowBytes: data.left() / rows,
				ids:  bufio.NewReaderSize(version.Plane(IDs), int(min(patchBufferBytes, 8*rows))),
				rows: bufio.NewReaderSize(data, int(min(patchBufferBytes, data.left()))),
			}
		}
	}
	return in
}

// patch lays a delta's rows, whose ids rise, over what it reads from under.
type patch struct {
	under     io.Reader
	of        Version
	ids, rows io.Reader
	left      int64 // rows whose ids have yet to be read
	rowBytes  int64
	// offset is that of the next read. The bytes from next up to end are what remains of the current row.
	offset, next, end int64
}

func (p *patch) Read(into []byte) (int, error) {
	count, err := p.under.Read(into)
	limit := p.offset + int64(count)
	for err == nil {
		if p.next == p.end && p.left > 0 {
			err = p.nextRow()
			continue
		}
		stop := min(p.end, limit)
		if p.next >= stop {
			p.offset = limit
			return count, nil
		}
		_, err = io.ReadFull(p.rows, into[p.next-p.offset:stop-p.offset])
		p.next = stop
	}
	return 0, err
}

func (p *patch) nextRow() error {
	var word [8]byte
	_, err := io.ReadFull(p.ids, word[:])
	id := int64(binary.LittleEndian.Uint64(word[:]))
	if err != nil || id < p.end/p.rowBytes || id >= p.of.Spec.Shape[0] {
		file := p.of.Plane(IDs).entry.in.file
		return cmp.Or(err, unusable(file.Name(), fmt.Errorf("row %d of key %s is out of order", id, p.of.Label())))
	}
	p.left--
	p.next = id * p.rowBytes
	p.end = p.next + p.rowBytes
	return nil
}

package checkpoint

import (
	"bytes"
	"os"
)

// What a caller needs to serve a checkpoint where it lies, and to follow its folder.

// Region is where a verified plane lies. Equal regions have the same bytes, also in different Readers.
type Region struct {
	File          *os.File // nil if the plane is absent
	Offset, Bytes int64
}

// Region is that of one of the version's own planes. It lasts until the Reader closes.
func (v Version) Region(plane string) Region {
	found := v.layer.entries.find(v.index, plane)
	if found == nil {
		return Region{}
	}
	return Region{found.in.file, found.offset, found.bytes()}
}

// ReadAt fills into from an offset in the plane. Any number of reads may run at once.
func (e Region) ReadAt(into []byte, offset int64) error {
	if len(into) == 0 {
		return nil
	}
	if _, err := e.File.ReadAt(into, e.Offset+offset); err != nil {
		return (&dataFile{file: e.File}).errReading(err)
	}
	return nil
}

// Successor tells apart the manifests that have replaced the reader's in its folder. It is empty if none has.
func (r *Reader) Successor() string {
	text, err := r.source.readManifest()
	if err != nil || bytes.Equal(text, r.text) {
		return ""
	}
	return string(text[max(len(text)-len(seal(nil)), 0):]) + "."
}

// shared gives the reader's own layer of the same save, if a later save has built on that. It may be called on nil.
func (r *Reader) shared(position int, of *manifest) *layer {
	if r == nil || position >= len(r.layers) || position == len(of.layers())-1 {
		return nil
	}
	own := r.manifest.layers()[position]
	for role, record := range of.layers()[position] {
		if own[role] != record {
			return nil
		}
	}
	r.layers[position].sharers.Add(1)
	return r.layers[position]
}

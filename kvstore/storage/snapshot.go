package storage

import (
	"hash/crc32"
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/storage/pieces"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// Snapshot is a part as it was at one moment, and is read in pieces while the part changes, or after it has been freed.
// It is exact: the part that a Restorer makes of it behaves from then on as the original did, bit for bit.
type Snapshot interface {
	// Next returns a nil meta at the end. meta lasts until the next call. data may be nil, and is the caller's to release.
	Next() (meta []byte, data *buffer.Buffer, err error)
	// Copied is the memory that the snapshot holds because the part has changed. Next frees that first, so a caller
	// bounds it by holding back updates.
	Copied() int
	// Progress runs from 0 to 1.
	Progress() float64
	Close()
}

// Restorer takes a Snapshot's pieces, in their order. Until Finish has succeeded, the part can only be freed.
type Restorer interface {
	Add(meta, data []byte) error
	Finish() error
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// digest covers the pieces so far, and their order.
type digest struct {
	pieces int
	crc    uint32
}

func (d *digest) add(meta, data []byte) {
	d.pieces++
	d.crc = crc32.Update(crc32.Update(d.crc, castagnoli, meta), castagnoli, data)
}

// The first field of every piece says whether it is the trailer.
func (d *digest) trailer(fields wire.Fields) wire.Fields {
	return fields.Bool(true).Int(d.pieces).Int(int(d.crc))
}

// checkedSnapshot ends a snapshot with a trailer that holds its digest.
type checkedSnapshot struct {
	Snapshot
	digest digest
	meta   wire.Fields
	ended  bool
}

// Ready reports whether Next would not wait for the disk.
func (s *checkedSnapshot) Ready() bool {
	rows, isTable := s.Snapshot.(*table.Snapshot)
	return !isTable || rows.Ready()
}

func (s *checkedSnapshot) Next() ([]byte, *buffer.Buffer, error) {
	meta, data, err := s.Snapshot.Next()
	switch {
	case err != nil || s.ended:
		return nil, nil, err
	case meta == nil:
		s.ended = true
		return s.digest.trailer(s.meta[:0]), nil, nil
	case data == nil:
		s.digest.add(meta, nil)
	default:
		s.digest.add(meta, data.Data)
	}
	s.meta = append(s.meta[:0].Bool(false), meta...)
	return s.meta, data, nil
}

type checkedRestorer struct {
	Restorer
	digest digest
	ended  bool
}

func (r *checkedRestorer) Add(meta, data []byte) error {
	fields := wire.Read(meta)
	isTrailer := fields.Bool()
	switch {
	case r.ended || fields.Err() != nil:
		return pieces.Damaged("it has a stray piece")
	case !isTrailer:
		r.digest.add(fields.Rest(), data)
		return r.Restorer.Add(fields.Rest(), data)
	case !slices.Equal(meta, r.digest.trailer(nil)):
		return pieces.Damaged("its checksum differs")
	}
	r.ended = true
	return nil
}

func (r *checkedRestorer) Finish() error {
	if !r.ended {
		return pieces.Damaged("it is cut short")
	}
	return r.Restorer.Finish()
}

// Snapshot implements Part.
func (t *Table) Snapshot() Snapshot { return &checkedSnapshot{Snapshot: t.rows.Snapshot(t.pool)} }

// Restore implements Part.
func (t *Table) Restore() Restorer { return &checkedRestorer{Restorer: t.rows.Rebuild()} }

// Snapshot implements Part.
func (d *Dense) Snapshot() Snapshot { return &checkedSnapshot{Snapshot: newDenseSnapshot(d)} }

// Restore implements Part.
func (d *Dense) Restore() Restorer { return &checkedRestorer{Restorer: &denseRestorer{dense: d}} }

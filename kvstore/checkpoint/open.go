package checkpoint

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"

	"github.com/gradwire/gradwire/core/base/status"
)

// Reader is a verified checkpoint. It holds its files open, so a later save does not disturb it.
type Reader struct {
	Contents Contents
	files    []*dataFile
}

// dataFile is an open safetensors file.
type dataFile struct {
	file      *os.File
	record    fileRecord
	dataStart int64
	entries   []entry // in file order
}

// Open reads and verifies every byte of the checkpoint in directory, in bounded memory.
func Open(ctx context.Context, directory string) (*Reader, error) {
	if directory == "" {
		return nil, status.Errorf(status.Argument, "cannot load the checkpoint: the folder's name is empty")
	}
	source := folder(directory)
	text, err := source.readManifest()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, status.Errorf(status.Argument, "there is no checkpoint in %q: %s is missing", directory, manifestName)
	}
	if err != nil {
		return nil, unusable(source.path(manifestName), err)
	}
	for {
		reader := &Reader{}
		failure := reader.open(ctx, source, text)
		if failure == nil {
			return reader, nil
		}
		reader.Close()
		// Readers take no lock, so a save may have just replaced the manifest and removed its files.
		newer, err := source.readManifest()
		if err != nil || bytes.Equal(newer, text) || ctx.Err() != nil {
			return nil, failure
		}
		text = newer
	}
}

func (r *Reader) open(ctx context.Context, source folder, text []byte) error {
	decoded, err := decodeManifest(text)
	if err != nil {
		return unusable(source.path(manifestName), err)
	}
	listed, err := decodeCatalog(decoded.Sections)
	if err != nil {
		return unusable(source.path(manifestName), err)
	}
	r.Contents = listed.Contents
	entries := listed.entries()
	for kind, record := range decoded.records() {
		file, size, err := source.open(record.Name)
		if err != nil {
			return unusable(source.path(record.Name), err)
		}
		r.files = append(r.files, &dataFile{file: file, record: *record, entries: entries[kind]})
		if err := checkSize(size, record.Bytes); err != nil {
			return unusable(file.Name(), err)
		}
	}
	for _, data := range r.files {
		if err := data.verify(ctx); err != nil {
			return err
		}
	}
	return nil
}

func checkSize(size, want int64) error {
	switch {
	case size < want:
		return fmt.Errorf("it is truncated: it has %d bytes of %d", size, want)
	case size > want:
		return fmt.Errorf("it is corrupt: it has %d bytes instead of %d", size, want)
	}
	return nil
}

// verify takes the checksum first, so that damage is called damage wherever it falls.
func (d *dataFile) verify(ctx context.Context) error {
	if err := d.scan(ctx, func(*bufio.Reader) error { return nil }); err != nil {
		return err
	}
	header, dataStart, err := readHeader(d.file, d.record.Bytes)
	if err == nil {
		d.dataStart = dataStart
		err = matchHeader(header, d.entries, d.record.Bytes-dataStart)
	}
	if err != nil {
		return unusable(d.file.Name(), err)
	}
	return nil
}

// Plane reads one plane from its start, so that a table's planes can be read side by side. It takes no checksum:
// the caller must not use what it read unless a later Stream returns nil. A plane that the key lacks is nil.
func (r *Reader) Plane(key int, plane string) *Plane {
	for _, data := range r.files {
		offset := data.dataStart
		for _, entry := range data.entries {
			if entry.key == key && entry.plane == plane {
				return &Plane{data.file, offset}
			}
			offset += entry.bytes()
		}
	}
	return nil
}

// Plane is a position in one of a Reader's planes.
type Plane struct {
	file   *os.File
	offset int64
}

// Next fills into with the next bytes, which must be within the plane.
func (p *Plane) Next(into []byte) error {
	if _, err := p.file.ReadAt(into, p.offset); err != nil {
		return unusable(p.file.Name(), whileReading(err))
	}
	p.offset += int64(len(into))
	return nil
}

// Read is Next, as an io.Reader.
func (p *Plane) Read(into []byte) (int, error) {
	if err := p.Next(into); err != nil {
		return 0, err
	}
	return len(into), nil
}

func whileReading(err error) error {
	if errors.Is(err, io.EOF) {
		return errors.New("it was truncated while it was being read")
	}
	return err
}

// Stream calls take once for each plane of each key: all values first, then the state. key is an index into
// Contents.Keys, and what take leaves unread is skipped. Each file's checksum is checked again at
// its end, so the caller must not use what it took unless Stream returns nil.
func (r *Reader) Stream(ctx context.Context, take func(key int, plane string, in io.Reader) error) error {
	for _, data := range r.files {
		if err := data.scan(ctx, func(in *bufio.Reader) error { return data.lendPlanes(in, take) }); err != nil {
			return err
		}
	}
	return nil
}

func (d *dataFile) lendPlanes(in *bufio.Reader, take func(key int, plane string, in io.Reader) error) error {
	unread := d.dataStart
	for _, entry := range d.entries {
		if _, err := in.Discard(int(unread)); err != nil {
			return err
		}
		plane := &io.LimitedReader{R: in, N: entry.bytes()}
		if _, isFeedback := HolderOf(entry.key); !isFeedback {
			if err := take(entry.key, entry.plane, plane); err != nil {
				return err
			}
		}
		unread = plane.N
	}
	return nil
}

// Close releases the files. It may be called more than once.
func (r *Reader) Close() {
	for _, data := range r.files {
		data.file.Close()
	}
}

// scan lets read consume the start of the file, reads the rest, and compares the checksum.
func (d *dataFile) scan(ctx context.Context, read func(*bufio.Reader) error) error {
	in := &input{ctx: ctx, data: d}
	buffered := bufio.NewReaderSize(in, int(min(bufferBytes, d.record.Bytes)))
	err := read(buffered)
	if err == nil {
		_, err = buffered.Discard(buffered.Buffered() + int(d.record.Bytes-in.offset))
	}
	switch sum := checksumText(in.sum); {
	case in.err != nil:
		return in.err
	case err != nil:
		return err
	case sum != d.record.CRC32C:
		return unusable(d.file.Name(), fmt.Errorf("it is corrupt: its checksum is %q instead of %q", sum, d.record.CRC32C))
	}
	return nil
}

// input reads a data file from its start and sums it. It remembers its error, which has a status.
type input struct {
	ctx    context.Context
	data   *dataFile
	offset int64
	sum    uint32
	err    error
}

func (i *input) Read(into []byte) (int, error) {
	if i.err == nil {
		i.err = interrupted(i.ctx)
	}
	if i.err != nil {
		return 0, i.err
	}
	left := i.data.record.Bytes - i.offset
	if left == 0 {
		return 0, io.EOF
	}
	count, err := i.data.file.ReadAt(into[:min(int64(len(into)), left, bufferBytes)], i.offset)
	i.sum = crc32.Update(i.sum, castagnoli, into[:count])
	i.offset += int64(count)
	if err != nil {
		i.err = unusable(i.data.file.Name(), whileReading(err))
	}
	return count, i.err
}

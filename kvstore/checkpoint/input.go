package checkpoint

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
)

// dataFile is an open file of a checkpoint.
type dataFile struct {
	file   *os.File
	record fileRecord
}

func (f folder) openData(record fileRecord) (*dataFile, error) {
	file, size, err := f.open(record.Name)
	switch {
	case err != nil:
		return nil, unusable(f.path(record.Name), err)
	case size < record.Bytes:
		err = fmt.Errorf("it is truncated: it has %d bytes of %d", size, record.Bytes)
	case size > record.Bytes:
		err = fmt.Errorf("it is corrupt: it has %d bytes instead of %d", size, record.Bytes)
	default:
		return &dataFile{file, record}, nil
	}
	file.Close()
	return nil, unusable(file.Name(), err)
}

func (d *dataFile) fromStart() *bufio.Reader {
	return bufio.NewReaderSize(io.NewSectionReader(d.file, 0, d.record.Bytes), int(min(bufferBytes, d.record.Bytes)))
}

// sumNext takes the checksum of so many bytes.
func (d *dataFile) sumNext(ctx context.Context, in *bufio.Reader, bytes int64) (sum uint32, err error) {
	for bytes > 0 {
		if in.Buffered() == 0 {
			if err := interrupted(ctx); err != nil {
				return 0, err
			}
			if _, err := in.Peek(1); err != nil {
				return 0, d.errReading(err)
			}
		}
		data, _ := in.Peek(int(min(bytes, int64(in.Buffered()))))
		sum = crc32.Update(sum, castagnoli, data)
		bytes -= int64(len(data))
		_, _ = in.Discard(len(data))
	}
	return sum, nil
}

func (d *dataFile) errReading(err error) error {
	if errors.Is(err, io.EOF) {
		err = errors.New("it was truncated while it was being read")
	}
	return unusable(d.file.Name(), err)
}

func (d *dataFile) checkSum(sum uint32) error {
	if text := checksumText(sum); text != d.record.CRC32C {
		return unusable(d.file.Name(), fmt.Errorf("it is corrupt: its checksum is %q instead of %q", text, d.record.CRC32C))
	}
	return nil
}

func (d *dataFile) verifyWhole(ctx context.Context) error {
	sum, err := d.sumNext(ctx, d.fromStart(), d.record.Bytes)
	if err != nil {
		return err
	}
	return d.checkSum(sum)
}

// verifyTensors takes the file's entries out of wanted, and gives each its place and its own checksum.
func (d *dataFile) verifyTensors(ctx context.Context, wanted map[string]*entry) error {
	header, dataStart, err := readHeader(d.file, d.record.Bytes)
	var entries []*entry
	if err == nil {
		entries, err = matchHeader(header, wanted, d.record.Bytes-dataStart)
	}
	if err != nil {
		// Damage is called damage wherever it falls.
		if damage := d.verifyWhole(ctx); damage != nil {
			return damage
		}
		return unusable(d.file.Name(), err)
	}
	in, offset := d.fromStart(), dataStart
	sum, err := d.sumNext(ctx, in, dataStart)
	for i := 0; err == nil && i < len(entries); i++ {
		next := entries[i]
		next.in, next.offset = d, offset
		next.sum, err = d.sumNext(ctx, in, next.bytes())
		sum = shiftSum(sum, next.bytes()) ^ next.sum
		offset += next.bytes()
	}
	if err != nil {
		return err
	}
	return d.checkSum(sum)
}

// eachLine gives errors that have no status.
func (d *dataFile) eachLine(ctx context.Context, take func(json.RawMessage) error) error {
	for in := d.fromStart(); interrupted(ctx) == nil; {
		line, err := in.ReadBytes('\n')
		if len(line) == 0 && errors.Is(err, io.EOF) {
			break
		}
		if err == nil {
			err = take(line)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Plane reads one tensor from its start. Its last read fails if the file has changed since Open.
type Plane struct {
	entry *entry // nil if the save has no such tensor, which then reads as empty
	done  int64
	sum   uint32
}

func (p *Plane) left() int64 {
	if p.entry == nil {
		return 0
	}
	return p.entry.bytes() - p.done
}

// Read fills all of into, unless the plane ends first.
func (p *Plane) Read(into []byte) (int, error) {
	if p.left() == 0 {
		return 0, io.EOF
	}
	into, data := into[:min(int64(len(into)), p.left())], p.entry.in
	if _, err := data.file.ReadAt(into, p.entry.offset+p.done); err != nil {
		return 0, data.errReading(err)
	}
	p.done += int64(len(into))
	p.sum = crc32.Update(p.sum, castagnoli, into)
	if p.left() == 0 && p.sum != p.entry.sum {
		return 0, unusable(data.file.Name(), fmt.Errorf("it is corrupt: its tensor %q changed while it was being read", p.entry.name))
	}
	return len(into), nil
}

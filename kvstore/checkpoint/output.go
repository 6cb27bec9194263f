package checkpoint

import (
	"bufio"
	"context"
	"hash/crc32"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// bufferBytes is the size of reads and writes: large, but still in cache for the checksum.
	bufferBytes = 1 << 20
	// writebackBytes is how much may gather before the disk is told to start on it.
	writebackBytes = 32 << 20
)

// output is a new file that sums what is written to it. Its errors have statuses.
type output struct {
	ctx     context.Context
	file    *os.File
	bytes   int64
	started int64 // bytes whose writeback has been asked for
	sum     uint32
}

// writeFile creates a file, lets fill write to it, and syncs it. The caller removes it on failure.
func (f folder) writeFile(ctx context.Context, name string, fill func(*bufio.Writer) error) (fileRecord, error) {
	file, err := os.OpenFile(f.path(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return fileRecord{}, unwritable(f.path(name), err)
	}
	defer file.Close()
	out := &output{ctx: ctx, file: file}
	buffered := bufio.NewWriterSize(out, bufferBytes)
	if err := fill(buffered); err != nil {
		return fileRecord{}, err
	}
	if err := buffered.Flush(); err != nil {
		return fileRecord{}, err
	}
	if err := file.Sync(); err != nil {
		return fileRecord{}, unwritable(file.Name(), err)
	}
	if err := file.Close(); err != nil {
		return fileRecord{}, unwritable(file.Name(), err)
	}
	return fileRecord{Name: name, Bytes: out.bytes, CRC32C: checksumText(out.sum)}, nil
}

func (o *output) Write(data []byte) (written int, err error) {
	for written < len(data) {
		if err := interrupted(o.ctx); err != nil {
			return written, err
		}
		piece := data[written:min(written+bufferBytes, len(data))]
		if _, err := o.file.Write(piece); err != nil {
			return written, unwritable(o.file.Name(), err)
		}
		o.sum = crc32.Update(o.sum, castagnoli, piece)
		o.bytes += int64(len(piece))
		written += len(piece)
		o.startWriteback()
	}
	return written, nil
}

// startWriteback overlaps the disk with the network, which shortens the final sync. It is only
// a hint: that sync reports any failure.
func (o *output) startWriteback() {
	if pending := o.bytes - o.started; pending >= writebackBytes {
		_ = unix.SyncFileRange(int(o.file.Fd()), o.started, pending, unix.SYNC_FILE_RANGE_WRITE)
		o.started = o.bytes
	}
}

package checkpoint

import (
	"context"
	"errors"
	"hash/crc32"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

const (
	// bufferBytes is the size of reads and writes: large, but still in cache for the checksum.
	bufferBytes = 1 << 20
	// A write of writebackBytes or more is sent on to the disk at once, which shortens the final sync.
	writebackBytes = 128 << 10
	// syncBytes is how much of that sync passes between two signs of progress.
	syncBytes = 32 << 20
)

// output is a new file that sums what is written to it: in order, or once it has a size in any order. Its errors have statuses.
type output struct {
	ctx            context.Context
	file           *os.File
	name, identity string
	bytes, written int64
	sum            uint32
}

func (f folder) newOutput(ctx context.Context, name string) (*output, error) {
	file, err := os.OpenFile(f.path(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return nil, unwritable(f.path(name), err)
	}
	return &output{ctx: ctx, file: file, name: name}, nil
}

// allocate gives the file its size. Where the file system can reserve the room, a full disk shows at once.
func (o *output) allocate(bytes int64) error {
	o.bytes = bytes
	err := unix.Fallocate(int(o.file.Fd()), 0, 0, bytes)
	if errors.Is(err, errors.ErrUnsupported) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EINTR) {
		err = o.file.Truncate(bytes)
	}
	var stat unix.Stat_t
	if err == nil {
		err = unix.Fstat(int(o.file.Fd()), &stat)
	}
	if err != nil {
		return unwritable(o.file.Name(), err)
	}
	o.identity = identityOf(&stat)
	return nil
}

// Write appends.
func (o *output) Write(data []byte) (int, error) {
	if err := o.put(data, o.bytes); err != nil {
		return 0, err
	}
	o.sum = crc32.Update(o.sum, castagnoli, data)
	o.bytes += int64(len(data))
	o.written = o.bytes
	return len(data), nil
}

func (o *output) writeAt(data []byte, offset int64) error {
	err := o.put(data, offset)
	if err == nil {
		o.count(offset, len(data), crc32.Checksum(data, castagnoli))
	}
	return err
}

func (o *output) put(data []byte, offset int64) error {
	if err := interrupted(o.ctx); err != nil {
		return err
	}
	if err := writeOut(o.file, data, offset); err != nil {
		return unwritable(o.file.Name(), err)
	}
	return nil
}

func writeOut(file *os.File, data []byte, offset int64) error {
	_, err := file.WriteAt(data, offset)
	if err == nil && len(data) >= writebackBytes {
		// It is only a hint: the final sync reports any failure.
		_ = unix.SyncFileRange(int(file.Fd()), offset, int64(len(data)), unix.SYNC_FILE_RANGE_WRITE)
	}
	return err
}

func (o *output) count(offset int64, bytes int, sum uint32) {
	o.sum ^= shiftSum(sum, o.bytes-offset-int64(bytes))
	o.written += int64(bytes)
}

// finish makes the file durable, and closes it.
func (o *output) finish() (fileRecord, error) {
	if o.written != o.bytes {
		return fileRecord{}, status.Errorf(status.Internal, "cannot save the checkpoint: %d bytes were written to %q, which has %d", o.written, o.name, o.bytes)
	}
	const wholly = unix.SYNC_FILE_RANGE_WAIT_BEFORE | unix.SYNC_FILE_RANGE_WRITE | unix.SYNC_FILE_RANGE_WAIT_AFTER
	for offset := int64(0); offset < o.bytes; offset += syncBytes {
		if err := interrupted(o.ctx); err != nil {
			return fileRecord{}, err
		}
		// The kernel reports a failed write once, so this may be the only chance to hear of it.
		err := unix.SyncFileRange(int(o.file.Fd()), offset, syncBytes, wholly)
		if err != nil && !errors.Is(err, errors.ErrUnsupported) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EPERM) && !errors.Is(err, unix.EINTR) {
			return fileRecord{}, unwritable(o.file.Name(), err)
		}
	}
	if err := errors.Join(o.file.Sync(), o.file.Close()); err != nil {
		return fileRecord{}, unwritable(o.file.Name(), err)
	}
	return fileRecord{Name: o.name, Bytes: o.bytes, CRC32C: checksumText(o.sum)}, nil
}

// Extent is a position in one of a Draft's files.
type Extent struct {
	out    *output
	Offset int64
}

// File gives what WriteInto needs to know of the extent's file.
func (e Extent) File() (name, identity string) { return e.out.name, e.out.identity }

// Write puts data there.
func (e Extent) Write(data []byte) error { return e.out.writeAt(data, e.Offset) }

// Written records that WriteInto has put so many bytes there.
func (e Extent) Written(bytes int, sum uint32) { e.out.count(e.Offset, bytes, sum) }

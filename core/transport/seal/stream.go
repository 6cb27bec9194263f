package seal

import (
	"encoding/binary"

	"github.com/gradwire/gradwire/core/wire"
)

// A stream of bytes travels as records: a sealed length, and then that many sealed bytes. The length is sealed by
// itself so that a changed one is an error at once, and not a wait for bytes that never come.
const (
	// MaxRecordBytes bounds a record's plain bytes.
	MaxRecordBytes = 64 << 10
	// RecordOverheadBytes is what a record adds to them.
	RecordOverheadBytes = prefixBytes + TagBytes

	lengthBytes = 4
	prefixBytes = lengthBytes + TagBytes
)

// Writer seals a stream into a buffer, from which its owner sends it.
type Writer struct {
	cipher     *Cipher
	buffer     []byte
	start, end int // the part that is sealed and not yet sent
}

// NewWriter borrows buffer.
func NewWriter(secret Secret, buffer []byte) *Writer {
	return &Writer{cipher: NewCipher(secret), buffer: buffer}
}

// Add seals as many whole records of plain as there is room for, and returns how many bytes it took.
func (w *Writer) Add(plain []byte) (taken int) {
	for taken < len(plain) {
		record := plain[taken:min(len(plain), taken+MaxRecordBytes)]
		out := w.buffer[w.end:]
		if len(record)+RecordOverheadBytes > len(out) {
			break
		}
		binary.LittleEndian.PutUint32(out, uint32(len(record)))
		w.end += w.cipher.Seal(out, out[:lengthBytes])
		w.end += w.cipher.Seal(out[prefixBytes:], record)
		taken += len(record)
	}
	return taken
}

// Pending is what has yet to be sent.
func (w *Writer) Pending() []byte { return w.buffer[w.start:w.end] }

// Sent drops bytes from the front of Pending. The buffer is reused once all are gone.
func (w *Writer) Sent(bytes int) {
	w.start += bytes
	if w.start == w.end {
		w.start, w.end = 0, 0
	}
}

// Reader opens a stream that its owner receives into a buffer.
type Reader struct {
	cipher     *Cipher
	buffer     []byte
	start, end int // the part that is received and not yet opened
	length     int // of the record whose prefix has been opened, or 0
	failure    error
}

// NewReader borrows buffer, which must hold the largest record.
func NewReader(secret Secret, buffer []byte) *Reader {
	return &Reader{cipher: NewCipher(secret), buffer: buffer}
}

// Ready reports whether Next can get further without more bytes.
func (r *Reader) Ready() bool {
	if r.length == 0 {
		return r.end-r.start >= prefixBytes
	}
	return r.end-r.start >= r.length+TagBytes
}

// Space is where to receive more bytes, when the Reader is not Ready.
func (r *Reader) Space() []byte {
	if r.start > 0 {
		r.start, r.end = 0, copy(r.buffer, r.buffer[r.start:r.end])
	}
	return r.buffer[r.end:]
}

// Received says how many bytes were put at the front of Space.
func (r *Reader) Received(bytes int) { r.end += bytes }

// Next opens one record into out, and returns its size, or 0 if it is not whole yet. An error is final.
func (r *Reader) Next(out []byte) (int, error) {
	if r.failure == nil && r.length == 0 && r.Ready() {
		r.failure = r.openPrefix()
	}
	if r.failure != nil || !r.Ready() {
		return 0, r.failure
	}
	length := r.length
	if length > len(out) {
		r.failure = wire.Malformed("a record of %d bytes, where at most %d may come", length, len(out))
	} else {
		r.failure = r.cipher.Open(out, r.take(length+TagBytes))
	}
	if r.failure != nil {
		return 0, r.failure
	}
	r.length = 0
	return length, nil
}

func (r *Reader) take(bytes int) []byte {
	r.start += bytes
	return r.buffer[r.start-bytes : r.start]
}

func (r *Reader) openPrefix() error {
	prefix := r.take(prefixBytes)
	if err := r.cipher.Open(prefix, prefix); err != nil {
		return err
	}
	length := binary.LittleEndian.Uint32(prefix)
	if length == 0 || length > MaxRecordBytes {
		return wire.Malformed("a record claims %d bytes", length)
	}
	r.length = int(length)
	return nil
}

// Package pieces packs the items of numbered arrays, in any order, into the pieces of a snapshot.
//
// That is what makes a snapshot copy-on-write by the row. Each item is packed once: just before it is first written,
// or else when a sweep comes to it. So an update costs a snapshot only what it changes, and that is sent and freed first.
package pieces

import (
	"math"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/wire"
)

// DataBytes is the room of a piece, unless one item is larger. Only the simulator changes it.
var DataBytes = 64 << 10

// A piece is full too once it takes metaBytes to say which items it has.
const metaBytes = 24 << 10

// Run is consecutive items of one array.
type Run struct{ Array, First, Count, ItemBytes int }

type piece struct {
	runs wire.Fields
	data *buffer.Buffer
}

func (p piece) bytes() int { return cap(p.runs) + cap(p.data.Data) }

// Packer is ready once it has its Pool.
type Packer struct {
	Pool *buffer.Pool

	full      fifo.Queue[piece]
	fullBytes int
	open      piece
	run       Run // the open piece's latest, which is not yet among its runs
	err       error
}

// Add copies an item. If memory runs out, Pop says so, and the update that caused the copy goes on.
func (p *Packer) Add(array, index int, item []byte) {
	if data := p.open.data; data != nil && (len(data.Data)+len(item) > cap(data.Data) || len(p.open.runs) > metaBytes) {
		p.Flush()
	}
	if p.open.data == nil && !p.begin(len(item)) {
		return
	}
	if p.run != (Run{array, index - p.run.Count, p.run.Count, len(item)}) {
		p.endRun()
		p.run = Run{array, index, 0, len(item)}
	}
	p.run.Count++
	p.open.data.Data = append(p.open.data.Data, item...)
}

func (p *Packer) begin(itemBytes int) bool {
	if p.err == nil {
		p.open.data, p.err = p.Pool.Get(max(DataBytes, itemBytes))
	}
	if p.err != nil {
		return false
	}
	p.open.data.Data = p.open.data.Data[:0]
	return true
}

func (p *Packer) endRun() {
	if r := p.run; r.Count > 0 {
		p.open.runs = p.open.runs.Int(r.Array).Int(r.First).Int(r.Count).Int(r.ItemBytes)
	}
	p.run = Run{}
}

// Flush counts the open piece as full.
func (p *Packer) Flush() {
	if p.open.data != nil {
		p.endRun()
		p.full.Push(p.open)
		p.fullBytes += p.open.bytes()
		p.open = piece{}
	}
}

// Ready reports whether Pop has a piece or an error.
func (p *Packer) Ready() bool { return p.full.Len() > 0 || p.err != nil }

// Pop returns the oldest full piece, or a nil meta if there is none. The caller releases data.
func (p *Packer) Pop() (meta []byte, data *buffer.Buffer, err error) {
	if p.err != nil || p.full.Len() == 0 {
		return nil, nil, p.err
	}
	oldest := p.full.Pop()
	p.fullBytes -= oldest.bytes()
	return oldest.runs, oldest.data, nil
}

// Bytes is the memory of the full pieces.
func (p *Packer) Bytes() int { return p.fullBytes }

// Free drops every piece.
func (p *Packer) Free() {
	p.Flush()
	for p.full.Len() > 0 {
		p.full.Pop().data.Release()
	}
	p.fullBytes = 0
}

// Unpack calls take with each run of a piece, and its items.
func Unpack(meta, data []byte, take func(run Run, items []byte) error) error {
	for r := wire.Read(meta); len(r.Rest()) > 0; {
		run := Run{r.Int(math.MaxInt32), r.Int(math.MaxInt / 2), r.Int(len(data)), r.Int(len(data))}
		bytes := run.Count * run.ItemBytes
		if r.Err() != nil || bytes == 0 || bytes > len(data) {
			return Damaged("a piece lists more than it holds")
		}
		if err := take(run, data[:bytes]); err != nil {
			return err
		}
		data = data[bytes:]
	}
	if len(data) > 0 {
		return Damaged("a piece holds more than it lists")
	}
	return nil
}

// Packed items are scattered, so the first few would fault in all of a restorer's huge pages in one long pause.
// A snapshot therefore begins with pieces for each of which the restorer only touches some of its memory.

// Pad lengthens such a piece in proportion to that memory, so that a link's window bounds the work that waits ahead of
// other frames.
func Pad(meta []byte, touchedBytes int) []byte {
	return append(meta, make([]byte, touchedBytes/128)...)
}

// Touch faults in memory whose contents are zeros or undefined.
func Touch(memory []byte) {
	const pageBytes = 4 << 10
	for i := 0; i < len(memory); i += pageBytes {
		memory[i] = 0
	}
}

// Damaged reports pieces that no snapshot made.
func Damaged(why string) error { return wire.Malformed("a snapshot is damaged: %s", why) }

// Marks has a flag for each item of an array.
type Marks []uint64

// NewMarks has none set.
func NewMarks(items int) Marks { return make(Marks, (items+63)/64) }

// Set sets an item's flag, and reports whether it was clear.
func (m Marks) Set(item int) bool {
	was := m.Has(item)
	m[item>>6] |= 1 << (item & 63)
	return !was
}

// Has reports whether an item's flag is set.
func (m Marks) Has(item int) bool { return m[item>>6]&(1<<(item&63)) != 0 }

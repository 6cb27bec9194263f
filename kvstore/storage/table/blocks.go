package table

import (
	"cmp"
	"encoding/binary"
)

// Disk is how a table with MaxMemory reaches its files. The shell provides it.
type Disk interface {
	Create() (File, error)
	// Start has run called on another thread. It then calls finish as the table's owner, and retries whatever waits for a Fetch.
	Start(run, finish func())
}

// File is scratch space. Read and Write may run at the same time, on different bytes.
type File interface {
	// Grow reserves space up to a size.
	Grow(bytes int64) error
	// Read fills into with an equal part from each offset.
	Read(offsets []int64, into []byte) error
	Write(offset int64, data []byte) error
	Close()
}

// address says where a slot's row is: nowhere, in a frame, or else in the file's entry of that number, counted from 1.
type address uint32

const (
	nowhere address = 0
	inFrame address = 1 << 31 // plus the frame's index
)

func (p address) resident() bool { return p >= inFrame }
func (p address) frame() int32   { return int32(p - inFrame) }

const (
	// An entry is a row after its slot, by which the cleaner tells whether it is still live.
	entryHeadBytes = 4
	maxBlockBytes  = 256 << 10
	// A file has two entries for each row, so that the emptiest block is at most half live.
	entriesPerRow = 2
	spareBlocks   = 2
	// maxTieredRows keeps every entry's number below inFrame.
	maxTieredRows = 1_000_000_000
	// A file grows by an eighth more than it must, up to maxGrowthBytes.
	maxGrowthBytes = 64 << 20
)

// blocks is a file that is only ever written in whole blocks of entries. That costs a tenth of writing each row
// in its own place, and never has to read the rest of a page first.
type blocks struct {
	file                 File
	entryBytes, perBlock int
	live                 []int32 // by block
	vacant               []int32 // blocks that may be written
}

func newBlocks(file File, rowBytes, blockBytes int) blocks {
	entryBytes := entryHeadBytes + rowBytes
	return blocks{file: file, entryBytes: entryBytes, perBlock: max(1, min(blockBytes, maxBlockBytes)/entryBytes)}
}

func (b *blocks) blockBytes() int { return b.perBlock * b.entryBytes }

func (b *blocks) first(block int32) address { return address(int(block)*b.perBlock + 1) }

func (b *blocks) offset(at address) int64 { return int64(at-1) * int64(b.entryBytes) }

// entry reads the i-th of the entries in data.
func (b *blocks) entry(data []byte, i int) (slot int32, row []byte) {
	data = data[i*b.entryBytes:][:b.entryBytes]
	return int32(binary.LittleEndian.Uint32(data)), data[entryHeadBytes:]
}

func appendEntry(data []byte, slot int32, row []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(data, uint32(slot)), row...)
}

// reserve makes room for so many rows.
func (b *blocks) reserve(rows int) error {
	needed := entriesPerRow*rows/b.perBlock + spareBlocks
	if rows == 0 || needed <= len(b.live) {
		return nil
	}
	if b.grow(needed+min(needed/8, maxGrowthBytes/b.blockBytes())) == nil {
		return nil
	}
	return b.grow(needed)
}

func (b *blocks) grow(count int) error {
	if err := b.file.Grow(int64(count) * int64(b.blockBytes())); err != nil {
		return err
	}
	for block := count - 1; block >= len(b.live); block-- {
		b.vacant = append(b.vacant, int32(block))
	}
	b.live = append(b.live, make([]int32, count-len(b.live))...)
	return nil
}

// take returns up to count vacant blocks. Each counts as live until its first address has been dropped once more than kept.
func (b *blocks) take(count int) (taken []int32) {
	for ; count > 0 && len(b.vacant) > 0; count-- {
		block := b.vacant[len(b.vacant)-1]
		b.vacant = b.vacant[:len(b.vacant)-1]
		b.live[block] = 1
		taken = append(taken, block)
	}
	return taken
}

func (b *blocks) keep(at address) { b.live[int(at-1)/b.perBlock]++ }

// drop passes over nowhere.
func (b *blocks) drop(at address) {
	if at == nowhere {
		return
	}
	block := int(at-1) / b.perBlock
	b.live[block]--
	if b.live[block] == 0 {
		b.vacant = append(b.vacant, int32(block))
	}
}

// emptiest cuts the file into up to count stretches, and returns the emptiest block of each, if it is worth cleaning.
func (b *blocks) emptiest(count int) (found []int32) {
	stretch := cmp.Or((len(b.live)+count-1)/count, 1)
	for first := 0; first < len(b.live); first += stretch {
		best := first
		for block := first; block < min(first+stretch, len(b.live)); block++ {
			if b.live[block] < b.live[best] {
				best = block
			}
		}
		if int(b.live[best]) <= b.perBlock*2/3 {
			found = append(found, int32(best))
		}
	}
	return found
}

package buffer

import "unsafe"

const (
	lineBytes = 64
	// rowsAhead is how far prefetching runs ahead of copying.
	rowsAhead = 16
	// prefetchedBytes of a row are asked for. The processor fetches the rest of a long one by itself.
	prefetchedBytes = 8 * lineBytes
)

// PrefetchRow asks for the first cache lines of a row.
func PrefetchRow(row []byte) {
	for i := 0; i < min(len(row), prefetchedBytes); i += lineBytes {
		Prefetch(unsafe.Pointer(&row[i]))
	}
}

// Gather fills block with the first of the rows that begin at starts. It prefetches later ones, also past the block's
// last, so the caller should pass all that it has yet to gather. A row may be exactly its own place in the block.
func Gather(block []byte, starts []*byte, rowBytes int) {
	if wholeRows(block, starts, rowBytes) > 0 && !gatherVectors(block, starts, rowBytes) {
		gatherPortably(block, starts, rowBytes)
	}
}

// Scatter is the reverse of Gather. It prefetches nothing, since it is for rows that have just been gathered.
func Scatter(starts []*byte, block []byte, rowBytes int) {
	if wholeRows(block, starts, rowBytes) > 0 && !scatterVectors(starts, block, rowBytes) {
		scatterPortably(starts, block, rowBytes)
	}
}

// wholeRows stands in for the bounds checks that assembly lacks.
func wholeRows(block []byte, starts []*byte, rowBytes int) int {
	count := len(block) / rowBytes
	if count*rowBytes != len(block) || count > len(starts) {
		panic("buffer: a block must hold whole rows, and each needs a start")
	}
	return count
}

func gatherPortably(block []byte, starts []*byte, rowBytes int) {
	for i := 0; len(block) > 0; i++ {
		if i+rowsAhead < len(starts) {
			PrefetchRow(unsafe.Slice(starts[i+rowsAhead], rowBytes))
		}
		block = block[copy(block, unsafe.Slice(starts[i], rowBytes)):]
	}
}

func scatterPortably(starts []*byte, block []byte, rowBytes int) {
	for i := 0; len(block) > 0; i++ {
		block = block[copy(unsafe.Slice(starts[i], rowBytes), block):]
	}
}

package versions

import (
	"encoding/binary"
	"errors"
	"math/bits"
)

// A delta is runs of new bytes. Each begins with a varint: the bytes skipped since the last run, times 4, plus its length
// less one. A run of 4 bytes or more has 3 there, and the rest of its length in a second varint.
const (
	lengthBits = 2
	longRun    = 1 << lengthBits
)

// Diff appends the delta that turns before into after. It gives up, and returns false, if their sizes differ or the
// delta would take more than limit bytes.
func Diff(delta, before, after []byte, limit int) ([]byte, bool) {
	if len(before) != len(after) {
		return delta, false
	}
	limit += len(delta)
	for end := 0; ; {
		first := nextDifference(before, after, end)
		if first == len(after) {
			return delta, true
		}
		skipped := first - end
		// One equal byte costs no more within a run than a new run would.
		for end = first + 1; end < len(after) && end-first <= limit; end++ {
			if before[end] == after[end] && (end+1 == len(after) || before[end+1] == after[end+1]) {
				break
			}
		}
		length := end - first
		delta = binary.AppendUvarint(delta, uint64(skipped<<lengthBits|(min(length, longRun)-1)))
		if length >= longRun {
			delta = binary.AppendUvarint(delta, uint64(length-longRun))
		}
		if len(delta)+length > limit {
			return delta, false
		}
		delta = append(delta, after[first:end]...)
	}
}

func nextDifference(before, after []byte, at int) int {
	for ; at+8 <= len(after); at += 8 {
		if changed := binary.LittleEndian.Uint64(before[at:]) ^ binary.LittleEndian.Uint64(after[at:]); changed != 0 {
			return at + bits.TrailingZeros64(changed)/8
		}
	}
	for at < len(after) && before[at] == after[at] {
		at++
	}
	return at
}

var errMalformedDelta = errors.New("a delta does not fit its block")

// Patch applies a delta to a block. If it fails, it may have applied a part.
func Patch(block, delta []byte) error {
	for len(delta) > 0 {
		token, size := binary.Uvarint(delta)
		if size <= 0 {
			return errMalformedDelta
		}
		delta = delta[size:]
		skipped, length := token>>lengthBits, token%longRun+1
		if length == longRun {
			more, size := binary.Uvarint(delta)
			if size <= 0 || more > BlockBytes {
				return errMalformedDelta
			}
			delta = delta[size:]
			length += more
		}
		if length > uint64(len(delta)) || skipped+length > uint64(len(block)) {
			return errMalformedDelta
		}
		copy(block[skipped:], delta[:length])
		block, delta = block[skipped+length:], delta[length:]
	}
	return nil
}

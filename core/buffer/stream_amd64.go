package buffer

import "unsafe"

const lineBytes = 64

//go:noescape
func streamLines(to, from *byte, lines int)

// Stream copies all of from, with stores that bypass the caches and so need not first read what they overwrite.
func Stream(to, from []byte) {
	head := min(len(from), int(-uintptr(unsafe.Pointer(unsafe.SliceData(to)))%lineBytes))
	tail := head + (len(from)-head)&^(lineBytes-1)
	copy(to[tail:len(from)], from[tail:])
	if copy(to, from[:head]); tail > head {
		streamLines(&to[head], &from[head], (tail-head)/lineBytes)
	}
}

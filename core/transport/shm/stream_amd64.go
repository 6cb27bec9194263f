package shm

//go:noescape
func streamLines(to, from *byte, lines int)

// streamCopy writes past the caches. to is aligned to a cache line, and from has at least one.
func streamCopy(to, from []byte) {
	whole := len(from) &^ (alignment - 1)
	copy(to[whole:len(from)], from[whole:])
	streamLines(&to[0], &from[0], whole/alignment)
}

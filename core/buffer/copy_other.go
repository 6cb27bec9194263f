//go:build !amd64

package buffer

// Copy copies all of from.
func Copy(to, from []byte) { copy(to[:len(from)], from) }

// Stream copies all of from.
func Stream(to, from []byte) { copy(to[:len(from)], from) }

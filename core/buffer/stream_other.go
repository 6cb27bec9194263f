//go:build !amd64

package buffer

// Stream copies all of from.
func Stream(to, from []byte) { copy(to[:len(from)], from) }

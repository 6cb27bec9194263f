//go:build !amd64

package buffer

// Copy copies all of from.
func Copy(to, from []byte) { copy(to[:len(from)], from) }

// ReadersClaim reports whether Claim does anything on this CPU.
func ReadersClaim() bool { return false }

// Claim does nothing here.
func Claim([]byte) {}

// Take is Copy.
func Take(to, from []byte) { Copy(to, from) }

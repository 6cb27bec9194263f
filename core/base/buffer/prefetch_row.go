package buffer

import "unsafe"

// PrefetchRow asks for the first cache lines of a row. The processor fetches the rest of a long one by itself.
func PrefetchRow(row []byte) {
	const lineBytes, lines = 64, 8
	for i := 0; i < min(len(row), lines*lineBytes); i += lineBytes {
		Prefetch(unsafe.Pointer(&row[i]))
	}
}

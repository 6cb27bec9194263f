package protocol

import (
	"math"
	"strings"

	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
)

// ReductionPrefix begins the name of a key that stands behind an all-reduce. No user's key is written so.
const ReductionPrefix = "allreduce "

// IsReduction reports whether a key stands behind an all-reduce. Such a key has rounds in any type of store.
func IsReduction(name string) bool { return strings.HasPrefix(name, ReductionPrefix) }

// Terms say what is to be done with a push.
type Terms struct {
	// Optimizer and Codec are encoded, and empty for none.
	Optimizer, Codec []byte
	// Nonce is the codec's, and below 2^63.
	Nonce uint64
	Op    reduce.Op
}

// Put gives a push its Meta. The usual push has only an optimizer, whose encoding is then all of it.
func (t Terms) Put(frame *wire.Frame) {
	if frame.Meta = t.Optimizer; len(t.Codec) > 0 || t.Op != reduce.Sum {
		frame.Flags |= FullTerms
		frame.Meta = wire.Fields(nil).Bytes(t.Optimizer).Bytes(t.Codec).Int(int(t.Nonce)).Int(int(t.Op))
	}
}

// ReadTerms points into the frame.
func ReadTerms(frame *wire.Frame) (Terms, error) {
	if frame.Flags&FullTerms == 0 {
		return Terms{Optimizer: frame.Meta}, nil
	}
	reader := wire.Read(frame.Meta)
	terms := Terms{reader.Bytes(), reader.Bytes(), uint64(reader.Int(math.MaxInt)), reduce.Op(reader.Int(math.MaxUint8))}
	return terms, reader.Err()
}

package worker

import (
	"maps"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/compress"
	"github.com/gradwire/gradwire/kvstore/compress/feedback"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// codecs are a store's choices of compression. Nil settings are none.
type codecs struct {
	byDefault *compress.Settings
	// byKey has the exceptions. A string key also stands for the all-reduce of that name.
	byKey map[Key]*compress.Settings
}

// of also reports whether the key was given its codec by name.
func (c *codecs) of(key Key) (codec *compress.Settings, listed bool) {
	if codec, listed = c.byKey[key]; listed {
		return codec, true
	}
	return c.byDefault, false
}

func compressible(dtype tensor.DType) bool { return dtype.Accumulator() == tensor.Float32 }

func errIncompressible(what string, dtype tensor.DType, codec *compress.Settings) error {
	return status.Errorf(status.Argument, "%s holds %v, and %s compresses only float32, float16 and bfloat16; set its compression to none",
		what, dtype, codec.Name())
}

// SetCompression applies from each key's next push. A nil codec removes it. Nil keys are all, present and future.
func (s *Store) SetCompression(codec *compress.Settings, keys []Key) error {
	return s.locked(func() error {
		if err := s.checkKeyed(); err != nil {
			return err
		}
		for _, key := range keys {
			if err := s.checkCompressible(key, codec); err != nil {
				return err
			}
		}
		if keys == nil {
			s.codecs = codecs{byDefault: codec}
		} else if s.codecs.byKey == nil {
			s.codecs.byKey = map[Key]*compress.Settings{}
		}
		for _, key := range keys {
			key.Name = strings.Clone(key.Name)
			s.codecs.byKey[key] = codec
		}
		if codec == nil {
			maps.DeleteFunc(s.restoring, func(key Key, _ *keySnapshot) bool {
				key.Reduced = ""
				return keys == nil || slices.Contains(keys, key)
			})
			s.forgetUncompressed()
		}
		return nil
	})
}

// forgetUncompressed drops the residuals of the keys that have no codec now, here and on the servers.
// One with a call pending keeps them until its next push.
func (s *Store) forgetUncompressed() {
	for key, known := range s.keys {
		key.Reduced = ""
		if codec, _ := s.codecs.of(key); codec != nil || known.carried.chunks == nil || !known.idle() {
			continue
		}
		known.carried.drop()
		known.postToEveryPart(new(protocol.DropResiduals))
	}
}

func (s *Store) checkCompressible(key Key, codec *compress.Settings) error {
	known, err := s.entry(key)
	switch {
	case err != nil && key.Named:
		return key.Check()
	case err != nil || codec == nil:
		return err
	case known.Table != nil:
		return status.Errorf(status.Argument, "key %s is a table, and rows are never compressed", known.name)
	case !compressible(known.Spec.DType):
		return errIncompressible("key "+known.name, known.Spec.DType, codec)
	}
	return nil
}

// chooseCodec is for a push of whole values.
func (a *access) chooseCodec(key Key) error {
	codec := a.call.codec
	if s := a.key.store; a.call.verb != verbAllReduce && (s.codecs.byDefault != nil || s.codecs.byKey != nil) {
		codec, _ = s.codecs.of(key)
	}
	if codec == nil {
		return nil
	}
	if codec.Skips(a.key.Spec.Bytes()) {
		if compressible(a.key.Spec.DType) {
			a.codec = codec.ForSmallKeys()
		}
		return nil
	}
	if !compressible(a.key.Spec.DType) {
		return errIncompressible("key "+a.key.name, a.key.Spec.DType, codec)
	}
	a.codec = codec
	return nil
}

// carried is what a worker's compression of one key carries from push to push.
type carried struct {
	pushes  uint64
	counted bool // step is that of a push of this run
	step    uint32
	chunks  []feedback.State // nil until the first
}

// count keeps the workers' counts equal, by taking each step that one skipped for a push.
func (c *carried) count(step uint32) {
	if c.counted {
		c.pushes += uint64(max(step, c.step+1) - c.step - 1)
	} else if c.pushes == 0 {
		c.pushes = uint64(step)
	}
	c.pushes, c.counted, c.step = c.pushes+1, true, step
}

// nonce is the same on every worker in a round, so that randomk draws the same places.
func (e *entry) nonce() uint64 {
	if e.carried.chunks == nil {
		e.carried.chunks = make([]feedback.State, e.grid.Chunks)
	}
	return (e.nameHash() + e.carried.pushes) << 1 >> 1
}

func (c *carried) drop() {
	for i := range c.chunks {
		c.chunks[i].Drop()
	}
}

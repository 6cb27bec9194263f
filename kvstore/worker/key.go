package worker

import (
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// MaxKeyBytes bounds a string key.
const MaxKeyBytes = 1024

// Key is a string if Named, and else an integer.
type Key struct {
	Named  bool
	Name   string
	Number int64
	// Reduced is the spec, as text, of the all-reduce that the key stands behind. It is empty for a user's key.
	Reduced string
}

// String is different for different keys, and safe to print.
func (k Key) String() string {
	if k.Reduced != "" {
		return protocol.ReductionPrefix + strconv.Quote(k.Name) + " of " + k.Reduced
	}
	if k.Named {
		return strconv.Quote(k.Name)
	}
	return strconv.FormatInt(k.Number, 10)
}

// ParseKey undoes String.
func ParseKey(text string) (key Key, err error) {
	if rest, isReduction := strings.CutPrefix(text, protocol.ReductionPrefix); isReduction {
		text, err = strconv.QuotedPrefix(rest)
		if err != nil {
			return key, err
		}
		key.Reduced = strings.TrimPrefix(rest[len(text):], " of ")
	}
	key.Named = strings.HasPrefix(text, `"`)
	if key.Named {
		key.Name, err = strconv.Unquote(text)
	} else {
		key.Number, err = strconv.ParseInt(text, 10, 64)
	}
	return key, err
}

// Check refuses a key that is too long.
func (k Key) Check() error {
	if len(k.Name) > MaxKeyBytes {
		return status.Errorf(status.Argument, "a key is longer than the limit of %d bytes", MaxKeyBytes)
	}
	return nil
}

func (s *Store) checkRoomFor(keys []Key) error {
	if len(s.keys)+len(keys) <= protocol.MaxKeys {
		return nil
	}
	added := map[Key]struct{}{}
	for _, key := range keys {
		if s.keys[key] == nil {
			added[key] = struct{}{}
		}
		if len(s.keys)+len(added) > protocol.MaxKeys {
			return status.Errorf(status.Argument, "%s would have more than the limit of %d keys; join small values into larger ones, or use a table",
				s.Label, protocol.MaxKeys)
		}
	}
	return nil
}

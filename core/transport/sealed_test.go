package transport_test

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/core/transport/seal"
)

var gate = handshake.Gate{Token: "the tests' own token", Job: handshake.NewJobID(), Timeout: time.Minute}

func secure(t *testing.T, dialed, accepted *transport.Socket) {
	together(t, func() error { return gate.Dial(dialed) }, func() error { return gate.Admit(accepted) })
}

// A capture keeps what a relay passed from one end to the other, for each connection.
type capture struct {
	mutex   sync.Mutex
	streams [][]byte
}

func (c *capture) observe(connection, _ int, piece []byte) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	for len(c.streams) <= connection {
		c.streams = append(c.streams, nil)
	}
	c.streams[connection] = append(c.streams[connection], piece...)
}

func TestASealedLinkShowsNothingAndRepeatsNothingWhenItResumes(t *testing.T) {
	for _, sealed := range []bool{false, true} {
		var seen capture
		p := network{subflows: 1, seed: 3, cutWithin: 1 << 20, sealed: sealed, tap: seen.observe}.open(t)
		a, b := &end{link: p.ends[0]}, &end{link: p.ends[1]}
		a.plan(b, repeat(shape{100, 20000, true}, 150)...)
		concurrently(t, a, b, func(e *end) error { return finish(e) })
		a.close()
		b.close()
		seen.mutex.Lock()
		frame := a.outgoing[7].frame(7)
		for _, part := range [][]byte{frame.Meta[:16], frame.Payload[5000:5016]} {
			if bytes.Contains(slices.Concat(seen.streams...), part) == sealed {
				t.Errorf("sealed %v: the capture says otherwise", sealed)
			}
		}
		// Every later connection begins with a record of the same length. Under one key and nonce, those would be equal.
		beginnings := map[string]bool{}
		for _, stream := range seen.streams[1:] {
			if len(stream) >= 16 && sealed {
				if beginnings[string(stream[:16])] {
					t.Error("two connections began alike")
				}
				beginnings[string(stream[:16])] = true
			}
		}
		if sealed && len(beginnings) < 3 || transport.Encrypted(a.link) != sealed {
			t.Errorf("sealed %v: the link resumed only %d times, or says that it is not", sealed, len(beginnings))
		}
		seen.mutex.Unlock()
	}
}

func TestAChangedByteFailsASealedLink(t *testing.T) {
	// In the first record's length and its tag, in a header, in payloads, and in the last byte that is sent.
	for _, position := range []int{0, 2, 10, 20, 50, 200, 70000, 300000, -1} {
		t.Run(fmt.Sprint("byte ", position), func(t *testing.T) {
			shapes := repeat(chunk, 3)
			if position < 0 {
				shapes, position = []shape{{}}, 64+seal.RecordOverheadBytes-1
			}
			p := network{subflows: 1, sealed: true, tap: func(_, offset int, piece []byte) {
				if at := position - offset; at >= 0 && at < len(piece) {
					piece[at] ^= 0x40
				}
			}}.open(t)
			a, b := &end{link: p.ends[0]}, &end{link: p.ends[1]}
			defer a.close()
			defer b.close()
			a.plan(b, shapes...)
			if err := finish(a, b); !errors.Is(err, seal.ErrAltered) {
				t.Errorf("after %d frames: %v", b.received, err)
			}
		})
	}
}

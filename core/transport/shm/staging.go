package shm

import (
	"math/bits"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/forkguard"
)

// Past crowdedBytes of staging, a link that has a payload on its way waits for that one. The rest is for the links that
// have none, so that a frozen peer holds up no other.
const (
	crowdedBytes    = 4 << 20
	maxStagingBytes = 16 << 20
)

// Staging is the memory that all the links of one loop pass payloads through. That loop's lock guards it.
type Staging struct {
	region *arena.Region
	// own is the loop's pool, which payloads are received into.
	own *buffer.Pool
	// Pool lies wholly in the region.
	Pool    buffer.Pool
	inUse   int
	closing []closingLink
}

// closingLink is what is left of a link that has closed while its peer may still read some payloads.
type closingLink struct {
	socket int // which says when the peer has closed too
	unread []*buffer.Buffer
}

// NewStaging takes the node's region and the loop's pool.
func NewStaging(region *arena.Region, own *buffer.Pool) *Staging {
	s := &Staging{region: region, own: own}
	s.Pool.Source = func(_, slabBytes int) (buffer.Mapping, error) { return region.Reserve(slabBytes) }
	return s
}

// ShareBuffers moves the loop's later buffers into the region while it has room, so that links send them with no copy.
func (s *Staging) ShareBuffers() {
	s.own.Source = func(bufferBytes, slabBytes int) (buffer.Mapping, error) {
		if bufferBytes > maxInlineBytes {
			if block, err := s.region.Spare(slabBytes); err == nil {
				return block, nil
			}
		}
		return buffer.Private(bufferBytes, slabBytes)
	}
}

// Trim frees what has been idle since the last Trim.
func (s *Staging) Trim() {
	s.closing = slices.DeleteFunc(s.closing, func(link closingLink) bool {
		if !peerHasClosed(link.socket) {
			return false
		}
		forkguard.Close(link.socket)
		for _, held := range link.unread {
			held.Mapping().(*arena.Block).Unpin()
			held.Release()
		}
		return true
	})
	s.Pool.Trim()
}

// Close follows the closing of the loop's links. What a peer may still read stays pinned.
func (s *Staging) Close() {
	for _, link := range s.closing {
		forkguard.Close(link.socket)
	}
	s.closing = nil
	s.Pool.Close()
}

// linger takes a closed link's socket and a hold on each of its unread buffers, until the peer has closed too.
func (s *Staging) linger(socket int, unread []*buffer.Buffer) {
	for _, held := range unread {
		held.Mapping().(*arena.Block).Pin()
	}
	_ = unix.Shutdown(socket, unix.SHUT_WR)
	s.closing = append(s.closing, closingLink{socket, unread})
}

// take returns nil if there is no room. It rounds to a power of two, since each size has slabs of its own.
func (s *Staging) take(bytes int) *buffer.Buffer {
	bytes = 1 << bits.Len(uint(bytes-1))
	if bytes > min(buffer.MaxBytes, maxStagingBytes-s.inUse) {
		return nil
	}
	taken, err := s.Pool.Get(bytes)
	if err != nil {
		return nil
	}
	s.inUse += bytes
	return taken
}

func (s *Staging) give(taken *buffer.Buffer) {
	s.inUse -= len(taken.Data)
	taken.Release()
}

// locate names data that lies in a buffer, if that lies in the region.
func locate(holder *buffer.Buffer, data []byte) (reference, bool) {
	block, shared := holder.Mapping().(*arena.Block)
	if !shared {
		return 0, false
	}
	ref, within := block.Locate(data)
	return refer(inPlace, uint64(ref)), within
}

//go:build rdma

package rdma

// #include "verbs.h"
import "C"

import (
	"errors"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
)

// endpoint is what the peer needs in order to connect to a pair and write to its ring.
type endpoint struct {
	GID      [16]byte `json:"gid"`
	LID      uint16   `json:"lid"`
	MTU      uint8    `json:"mtu"`
	Number   uint32   `json:"number"`
	Sequence uint32   `json:"sequence"`
	Ring     uint64   `json:"ring"`
	Key      uint32   `json:"key"`
}

// pair is a queue pair, with its registered rings and its completion channel.
type pair struct {
	verbs              *C.struct_pair // apart, since C may not be lent memory that holds Go pointers
	source             source
	own                endpoint
	memory             []byte
	outgoing, incoming []byte
	// signals is readable after a completion that arm asked for.
	signals int
	// unfinished counts the writes that the peer's device has yet to acknowledge.
	unfinished int
	batch      [C.POLL_BATCH]C.struct_completion
}

func openPair(from source) (*pair, error) {
	context, err := openDevice(from.device)
	if err != nil {
		return nil, err
	}
	memory, err := mapRings()
	if err != nil {
		return nil, err
	}
	half := len(memory) / 2
	p := &pair{verbs: new(C.struct_pair), source: from, signals: -1, memory: memory, outgoing: memory[:half:half], incoming: memory[half:]}
	if err := errno(C.pair_open(p.verbs, context, C.uint8_t(from.number), queueDepth)); err != nil {
		p.close()
		if errors.Is(err, unix.ENOMEM) {
			return nil, registrationError(err) // the queues count against the same limit
		}
		return nil, fmt.Errorf("cannot create a queue pair on %v: %w", from, err)
	}
	p.signals = int(p.verbs.channel.fd)
	forkguard.Add(p.signals)
	if err := errno(C.pair_register(p.verbs, unsafe.Pointer(&p.outgoing[0]), unsafe.Pointer(&p.incoming[0]), C.size_t(half))); err != nil {
		p.close()
		return nil, registrationError(err)
	}
	p.own = endpoint{
		GID: from.gid.As16(), LID: uint16(p.verbs.port.lid), MTU: uint8(p.verbs.port.active_mtu),
		Number: uint32(p.verbs.queues.qp_num), Sequence: rand.Uint32N(1 << 24),
		Ring: uint64(uintptr(p.verbs.incoming.addr)), Key: uint32(p.verbs.incoming.rkey),
	}
	return p, nil
}

// retryExponent makes the device give up within about peerTimeout: it tries 8 times, 4096 ns << exponent apart.
// The bounds, 67 ms and 4.3 s, allow for congestion and keep a lost packet from costing too much.
func retryExponent(peerTimeout time.Duration) int {
	return min(max(bits.Len64(uint64(peerTimeout/8/4096))-1, 14), 20)
}

func (p *pair) connect(peer endpoint, peerTimeout time.Duration) error {
	route := C.struct_route{
		port: C.uint8_t(p.source.number), gid_index: C.uint8_t(p.source.gidIndex), mtu: C.uint8_t(min(p.own.MTU, peer.MTU)),
		timeout: C.uint8_t(retryExponent(peerTimeout)), sequence: C.uint32_t(p.own.Sequence),
		peer_lid: C.uint16_t(peer.LID), peer_number: C.uint32_t(peer.Number), peer_sequence: C.uint32_t(peer.Sequence),
	}
	for i, octet := range peer.GID {
		route.peer_gid[i] = C.uint8_t(octet)
	}
	// Within an InfiniBand subnet the LID is enough, unless the port says otherwise.
	if p.source.fabric == roce || [8]byte(p.own.GID[:]) != [8]byte(peer.GID[:]) || p.verbs.port.flags&C.IBV_QPF_GRH_REQUIRED != 0 {
		route.global = 1
	}
	p.verbs.peer_ring, p.verbs.peer_key = C.uint64_t(peer.Ring), C.uint32_t(peer.Key)
	if err := errno(C.pair_connect(p.verbs, &route)); err != nil {
		return p.unreachable(err)
	}
	return nil
}

func (p *pair) unreachable(cause error) error {
	return fmt.Errorf("%v does not reach the peer (%w); check the fabric's cables and MTU, or choose a port with GRADWIRE_RDMA_DEVICE", p.source, cause)
}

func (p *pair) write(offset, bytes uint64, immediate uint32) error {
	if err := errno(C.pair_write(p.verbs, C.uint32_t(offset), C.uint32_t(bytes), C.uint32_t(immediate))); err != nil {
		return fmt.Errorf("cannot post an RDMA write: %w", err)
	}
	p.unfinished++
	return nil
}

// poll takes every completion, and gives arrived the immediate of each of the peer's writes.
func (p *pair) poll(arrived func(immediate uint32) error) error {
	for {
		count := C.pair_poll(p.verbs, &p.batch[0])
		if count < 0 {
			return fmt.Errorf("cannot poll %v: %w", p.source, errno(-count))
		}
		for _, completion := range p.batch[:count] {
			if completion.status != C.IBV_WC_SUCCESS {
				return fmt.Errorf("RDMA on %v failed: %s", p.source, C.GoString(C.verbs_status_text(completion.status)))
			}
			if completion.arrived == 0 {
				p.unfinished--
			} else if err := arrived(uint32(completion.immediate)); err != nil {
				return err
			}
		}
		if count < C.POLL_BATCH {
			return nil
		}
	}
}

func (p *pair) arm(writesToo bool) error {
	var flag C.int
	if writesToo {
		flag = 1
	}
	return errno(C.pair_arm(p.verbs, flag))
}

func (p *pair) takeSignals() { C.pair_take_signals(p.verbs) }

func (p *pair) close() {
	if p.signals >= 0 {
		// forkguard must be the one to close it. libibverbs then closes a number that is no descriptor.
		forkguard.Close(p.signals)
		p.verbs.channel.fd = -1
	}
	C.pair_close(p.verbs)
	_ = unix.Munmap(p.memory)
}

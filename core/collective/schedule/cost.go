package schedule

import (
	"math"
	"slices"
)

// The cost model counts nanoseconds on a nominal network of 25 Gbit/s. Only its ratios matter, and those are much the
// same on slower networks, whose hops are longer too. It uses integers, so that every CPU makes the same choice.
const (
	hopNanos   = 30_000
	frameNanos = 8_000
	// What a host's link carries in a microsecond, and what a member takes from its neighbors.
	linkBytes, localBytes = 3_000, 8_000
	// A link loses a tenth when it has more flows than a ring gives it.
	ringFlows, contentionPercent = 2, 110
	// Where a butterfly is uneven, some hosts stand in for a missing one.
	unevenPercent = 150
	maxRadix      = 8
)

const (
	// MaxCarriedBytes bounds the data that a member sends at once while agreeing.
	MaxCarriedBytes = 128 << 10
	// Within a host, a chunk is folded and sent back while it is still in cache.
	hostChunkBytes = 128 << 10
	// Between hosts, the first and the last chunk cross the wire with nothing to overlap them.
	networkChunkBytes = 32 << 10
	minChunkBytes     = 16 << 10
	// maxChunkBytes is what a frame holds.
	maxChunkBytes = 256 << 10
)

func onLink(bytes int) int { return bytes / (linkBytes / 1000) }
func inHost(bytes int) int { return bytes / (localBytes / 1000) }

// newButterfly has the radices with which agreement is quickest.
func newButterfly(hosts int) butterfly {
	best, least := butterfly{hosts: hosts}, math.MaxInt
	var search func(radices []int, product, most int)
	search = func(radices []int, product, most int) {
		tried := butterfly{hosts, radices}
		nanos := tried.depth()*hopNanos + tried.degree()*frameNanos
		if product > hosts {
			nanos += hopNanos
		}
		if nanos >= least {
			return
		}
		if product >= hosts {
			best.radices, least = slices.Clone(radices), nanos
			return
		}
		for radix := most; radix >= 2; radix-- {
			search(append(radices, radix), product*radix, radix)
		}
	}
	search(nil, 1, maxRadix)
	return best
}

// Carries reports whether a call's data should go with the rounds of agreement, if those are not Direct. An all-reduce
// is then folded as they merge offers. For the other kinds every member gets all the data.
func (t *Topology) Carries(call Call) bool {
	switch call.Kind {
	case AllReduce:
		wide := call.Bytes * call.Widening
		if wide > MaxCarriedBytes {
			return false
		}
		_, planned := t.chooseAllReduce(&call)
		return onLink(wide*t.butterfly.degree())+2*inHost(call.Bytes*t.blockLoad()) <= planned
	case Broadcast, AllGather:
		return call.total() <= MaxCarriedBytes/2
	case Gather:
		return call.Bytes*len(t.places) <= MaxCarriedBytes/2
	}
	return false
}

// blockLoad is how many members a leader hears from on the first host.
func (t *Topology) blockLoad() int { return len(t.hosts[0][0]) - 1 + min(1, len(t.hosts[0])-1) }

func (t *Topology) choose(call *Call) layout {
	// A member that is short of room sends a small call's data after agreement. It must be folded in the same order.
	small := layout{shape: t.butterfly, owners: 1, stripes: 1, flat: t.direct}
	switch {
	case call.Kind == Gather || call.Kind == Scatter || call.Kind == AllToAll:
		return small
	case t.direct && call.largest()*(len(t.places)-1) <= MaxCarriedBytes, !t.direct && t.Carries(*call):
		return small
	case call.Kind == AllReduce:
		chosen, _ := t.chooseAllReduce(call)
		return chosen
	case call.Slots != nil:
		return t.chooseSlotted(call)
	}
	return t.chooseRooted(call)
}

// choice keeps the cheapest layout, or the first of those.
type choice struct {
	layout
	nanos int
}

func (c *choice) consider(tried layout, nanos int) {
	if c.stripes == 0 || nanos < c.nanos {
		*c = choice{tried, nanos}
	}
}

// load is what a schedule asks of the busiest host's link, each way.
type load struct{ hops, bytes, frames, flows int }

func (l load) nanos(segmentBytes int) int {
	wire := onLink(l.bytes)
	if l.flows > ringFlows {
		wire = wire / 100 * contentionPercent
	}
	return l.hops*(hopNanos+onLink(min(segmentBytes, networkChunkBytes))) + wire + l.frames*frameNanos
}

// ringLoad is for one pass round the ring, in which the bytes are widened after the first hop.
func (t *Topology) ringLoad(bytes, widening int) load {
	hops := len(t.hosts) - 1
	segment := bytes / len(t.hosts)
	first := segment * t.firstWidening(widening)
	return load{hops, first + (hops-1)*segment*widening, hops, ringFlows}
}

// firstWidening is that of what leaves a host first: a lone member sends its data as it is.
func (t *Topology) firstWidening(widening int) int {
	if len(t.places) == len(t.hosts) {
		return 1
	}
	return widening
}

// butterflyLoad is for one pass through the trees of the first owners hosts.
func (t *Topology) butterflyLoad(bytes, widening, owners int) load {
	total := load{hops: t.butterfly.depth(), flows: t.butterfly.degree()}
	sharers, wide := 1, t.firstWidening(widening)
	for _, radix := range slices.Backward(t.butterfly.radices) {
		sharers = min(sharers*radix, owners)
		total.bytes += bytes / sharers * (radix - 1) * wide
		total.frames += owners / sharers * (radix - 1)
		wide = widening
	}
	if !t.butterfly.even() {
		total.bytes = total.bytes / 100 * unevenPercent
	}
	return total
}

func (l load) plus(other load) load {
	return load{l.hops + other.hops, l.bytes + other.bytes, l.frames + other.frames, max(l.flows, other.flows)}
}

// stripesFor spreads a host's work over its members, while segments stay worth their frames.
func (t *Topology) stripesFor(segmentBytes int) int {
	return max(1, min(t.stripes, segmentBytes/minChunkBytes))
}

// withinHosts is the cost of bringing some segments to their leaders, and back.
func (t *Topology) withinHosts(bytes, owners, stripes int) int {
	if t.blockLoad() == 0 {
		return 0
	}
	return 2 * (hopNanos*len(t.hosts[0]) + inHost(bytes/stripes*t.blockLoad()) + owners*t.blockLoad()*frameNanos)
}

func (t *Topology) chooseAllReduce(call *Call) (layout, int) {
	hosts, bytes := len(t.hosts), call.Bytes
	if hosts == 1 {
		stripes := t.stripesFor(bytes)
		return layout{shape: t.butterfly, owners: 1, stripes: stripes}, t.withinHosts(bytes, 1, stripes)
	}
	var best choice
	if len(t.servers) > 0 && !call.Unserved {
		t.considerServers(&best, call)
	}
	for owners := hosts; owners > 0; owners /= 2 {
		stripes := t.stripesFor(bytes / owners)
		both := t.butterflyLoad(bytes, call.Widening, owners).plus(t.butterflyLoad(bytes, 1, owners))
		best.consider(layout{shape: t.butterfly, owners: owners, stripes: stripes}, both.nanos(bytes/owners)+t.withinHosts(bytes, owners, stripes))
	}
	stripes := t.stripesFor(bytes / hosts)
	both := t.ringLoad(bytes, call.Widening).plus(t.ringLoad(bytes, 1))
	best.consider(layout{shape: ring{hosts}, owners: hosts, stripes: stripes}, both.nanos(bytes/hosts)+t.withinHosts(bytes, hosts, stripes))
	return best.layout, best.nanos
}

// considerServers balances the links of the n worker hosts and the k serving hosts, as BytePS does: a serving host
// takes 2(n-1)/D of the bytes and a worker host (n-k)/D, where D = n² + kn - 2k.
func (t *Topology) considerServers(best *choice, call *Call) {
	n, k := len(t.hosts), len(t.servers)
	tried := layout{served: 1}
	if k < n {
		tried.owners = n
		tried.served = float64(2*(n-1)*k) / float64(n*n+k*n-2*k)
	}
	served := int(float64(call.Bytes) * tried.served)
	rest, owners := call.Bytes-served, tried.owners+k
	tried.stripes = t.stripesFor(call.Bytes / owners)
	// With many serving hosts, each takes only some stripes, so that a member has fewer links.
	tried.perServer = max(1, min(tried.stripes, maxHostLinks*tried.stripes/k))
	// Several servers on one host share its work.
	tried.perServer = max(tried.perServer, min(len(t.servers[0]), maxHostLinks/k))
	star := load{hops: 2, bytes: served * t.firstWidening(call.Widening), frames: n, flows: max(n, k)}
	consider := func(shape shape, up, down load) {
		total := up.plus(down).plus(star)
		total.hops = max(star.hops, up.hops+down.hops)
		tried.shape = shape
		best.consider(tried, total.nanos(call.Bytes/owners)+t.withinHosts(call.Bytes, owners, tried.stripes))
	}
	if k >= n {
		consider(t.butterfly, load{}, load{})
		return
	}
	consider(t.butterfly, t.butterflyLoad(rest, call.Widening, n), t.butterflyLoad(rest, 1, n))
	consider(ring{n}, t.ringLoad(rest, call.Widening), t.ringLoad(rest, 1))
}

// chooseSlotted is for a call with a tree for each member, which is half of an all-reduce.
func (t *Topology) chooseSlotted(call *Call) layout {
	var best choice
	hosts, bytes := len(t.hosts), call.total()
	best.consider(layout{shape: t.butterfly, stripes: t.stripes}, t.butterflyLoad(bytes, call.Widening, hosts).nanos(call.largest()))
	if hosts > 2 {
		best.consider(layout{shape: ring{hosts}, stripes: t.stripes}, t.ringLoad(bytes, call.Widening).nanos(call.largest()))
	}
	return best.layout
}

// chooseRooted is for a broadcast or a reduce. Chunks follow each other, so a deep tree costs its depth only once.
func (t *Topology) chooseRooted(call *Call) layout {
	hosts, wide := len(t.hosts), call.Bytes*call.Widening
	tried := layout{shape: t.butterfly, owners: 1, stripes: t.stripesFor(call.Bytes / 2)}
	if hosts == 1 && len(t.hosts[0]) == 1 {
		tried.stripes = 1 // The root serves its block itself, in rank order.
	}
	var best choice
	best.consider(tried, t.butterflyLoad(call.Bytes, call.Widening, 1).nanos(call.Bytes))
	if hosts > 2 {
		const fanOut = 3
		tried.shape = binary{hosts}
		best.consider(tried, load{tried.shape.depth(), fanOut * wide, fanOut, fanOut}.nanos(call.Bytes))
		tried.shape = ring{hosts}
		best.consider(tried, load{tried.shape.depth(), wide, 1, 1}.nanos(call.Bytes))
	}
	return best.layout
}

func (t *Topology) chunkBytes(call *Call, segments int) int {
	if call.Kind == AllToAll || len(t.hosts) == 1 && len(t.hosts[0]) == 1 && (call.Kind == Broadcast || call.Kind == AllGather) {
		return maxChunkBytes // Nothing is passed on.
	}
	segmentBytes := call.largest()
	if call.Kind == AllReduce || call.Kind == Reduce || call.Kind == Broadcast {
		segmentBytes /= segments
	}
	chunk := hostChunkBytes
	// A long segment can afford larger chunks, which cost less for each byte.
	for len(t.hosts) > 1 && chunk > networkChunkBytes && segmentBytes < 256*chunk {
		chunk /= 2
	}
	// The hops of a medium segment should overlap. In a crowded host other segments fill the gaps, and a frame costs a wake-up.
	crowded := len(t.hosts) == 1 && len(t.hosts[0]) > 1 && segments >= t.stripes
	for !crowded && chunk > minChunkBytes && segmentBytes < 4*chunk {
		chunk /= 2
	}
	return min(chunk, maxChunkBytes/call.Widening)
}

package schedule

import "slices"

// Alignment divides the offset of every segment, so that no element or cache line is split.
const Alignment = 64

// Own stands among a step's children for the node's own input.
const Own = -2

// Kind is a pattern of traffic.
type Kind uint8

// The kinds.
const (
	AllReduce Kind = iota
	Reduce
	ReduceScatter
	Broadcast
	AllGather
	Gather
	Scatter
	AllToAll
)

// Call is what a plan depends on.
type Call struct {
	Kind Kind
	Root int
	// Bytes is the size of each tensor. Slots has that of each member's instead, in an AllGather or a ReduceScatter.
	Bytes int
	Slots []int
	// Pair has the size for an AllToAll. Steps asks it only about the node that it is given.
	Pair func(from, to int) int
	// Widening is how many times as large a partial result is as the data. It is 1 for a kind that does not reduce.
	Widening int
	// Unserved keeps the call off the dedicated servers.
	Unserved bool
}

// Step is one node's part in one segment: bytes Start to End of a tensor.
//
// If the plan climbs, the node folds what its children send and sends that to its parent. The root thus has the
// result. Otherwise the result is the root's input. It then descends to the nodes that want it.
type Step struct {
	Segment    int
	Start, End int
	// Input and Output are places among the call's tensors, or None.
	Input, Output int
	// Parent is None for the root. Children are in the order of folding.
	Parent   Edge
	Children []Edge
	// Circles says that between hosts the result goes on round a ring, and does not turn back. It comes from Before
	// and goes to After, which are None at its ends.
	Circles       bool
	Before, After int
	// Window is the part of its links' windows to other hosts that a leaf may fill. It is 0 if there is one host.
	Window float64
}

// Edge leads to a neighbor in a segment's tree.
type Edge struct {
	Node int
	// Result says that the result descends this edge. Otherwise only the credit for more data does.
	Result bool
	// OneWay says that nothing descends it, since the result circles.
	OneWay bool
}

// Plan is how a call's data moves. It is the same on every node.
type Plan struct {
	// Climbs says that data goes up the trees.
	Climbs     bool
	ChunkBytes int
	Segments   int

	topology *Topology
	call     Call
	layout
}

// layout is what the cost model chooses.
type layout struct {
	shape shape
	// In an all-reduce the first owners hosts each own a segment of every stripe. Each serving host that is used
	// owns perServer segments, and those have served of the bytes.
	owners, stripes int
	perServer       int
	served          float64
	// flat sends everything straight to the member that wants it, or to member 0.
	flat bool
}

// Plan chooses the cheapest way for a call. The choice never depends on a measurement, so that bits repeat between runs.
func (t *Topology) Plan(call Call) *Plan {
	p := &Plan{topology: t, call: call, Climbs: call.Kind != Broadcast && call.Kind != AllGather && call.Kind != AllToAll}
	p.layout = t.choose(&call)
	switch members := len(t.places); call.Kind {
	case AllReduce, Reduce, Broadcast:
		p.Segments = p.owners*p.stripes + p.perServer*len(t.servers)
	case AllToAll:
		p.Segments = members * members
	default:
		p.Segments = members
	}
	p.ChunkBytes = t.chunkBytes(&call, p.Segments)
	return p
}

// UsesServers reports whether dedicated servers take part.
func (p *Plan) UsesServers() bool { return p.perServer > 0 }

// Steps lists a node's parts, without those that have no bytes.
func (p *Plan) Steps(node int) (steps []Step) {
	add := func(segment int) {
		if step, found := p.Step(node, segment); found {
			steps = append(steps, step)
		}
	}
	if p.call.Kind != AllToAll {
		for segment := range p.Segments {
			add(segment)
		}
		return steps
	}
	// Each starts with another member, so that they do not all send to the same one at once.
	members := len(p.topology.places)
	for turn := range members {
		other := (node + turn) % members
		add(node*members + other)
		if other != node {
			add(other*members + node)
		}
	}
	return steps
}

// Step is a node's part in a segment, if it has one.
func (p *Plan) Step(node, segment int) (step Step, found bool) {
	switch p.call.Kind {
	case AllToAll:
		step, found = p.pairStep(node, segment)
	case Gather, Scatter:
		step, found = p.pathStep(node, segment)
	default:
		step, found = p.treeStep(node, segment)
	}
	step.Segment = segment
	return step, found && step.Start < step.End
}

// Message is the step of either end of a copy from one node's first input to another's first output.
func Message(peer, bytes int, sends bool) Step {
	if sends {
		return Step{End: bytes, Output: None, Parent: Edge{Node: None}, Children: []Edge{{Node: peer, Result: true}}}
	}
	return Step{End: bytes, Input: None, Parent: Edge{Node: peer, Result: true}}
}

func (p *Plan) pairStep(node, segment int) (step Step, found bool) {
	from, to := segment/len(p.topology.places), segment%len(p.topology.places)
	switch {
	case node == from && node == to:
		step = Step{End: p.call.Pair(from, to), Input: to, Output: from, Parent: Edge{Node: None}}
	case node == from:
		step = Message(to, p.call.Pair(from, to), true)
		step.Input = to
	case node == to:
		step = Message(from, p.call.Pair(from, to), false)
		step.Output = from
	}
	return step, node == from || node == to
}

// pathStep passes a member's tensor along the one path between it and the root, which spares the root a link to each.
func (p *Plan) pathStep(node, member int) (Step, bool) {
	tree := p.topology.toMember(p.shape, p.call.Root, 0)
	if p.flat {
		tree = p.topology.star(p.call.Root)
	}
	from, found := tree.below(node, member)
	if !found {
		return Step{}, false
	}
	to, input, output := tree.parent(node), 0, member
	if p.call.Kind == Scatter {
		from, to, input, output = to, from, member, 0
	}
	step := Step{End: p.call.Bytes, Input: None, Output: None, Parent: Edge{Node: to}, Children: []Edge{{Node: from}}}
	if from == None {
		step.Input = input
		step.Children[0].Node = Own
	}
	if to == None {
		step.Output = output
	}
	if len(p.topology.hosts) > 1 {
		step.Window = float64(tree.hops()) / float64(len(p.topology.places))
		if p.call.Kind == Gather && p.flat {
			step.Window = 1
		}
	}
	return step, true
}

func (p *Plan) treeStep(node, segment int) (Step, bool) {
	tree, focus := p.tree(segment)
	if !tree.has(node) {
		return Step{}, false
	}
	step := Step{Input: None, Output: None}
	step.Start, step.End = p.extent(segment)
	if step.Start == step.End {
		return step, false
	}
	p.nameTensors(&step, node, focus)
	wants := func(other int) bool {
		if p.call.Kind != Reduce && p.call.Kind != ReduceScatter {
			return true
		}
		_, above := tree.below(other, focus)
		return above
	}
	step.Parent = Edge{Node: tree.parent(node), Result: wants(node)}
	for _, source := range tree.sources(node) {
		if source != node {
			step.Children = append(step.Children, Edge{Node: source, Result: wants(source)})
		} else if p.Climbs {
			step.Children = append(step.Children, Edge{Node: Own})
		}
	}
	if _, isRing := tree.shape.(ring); isRing && p.call.Kind == AllReduce {
		tree.circle(&step, node)
	}
	if p.Climbs && len(p.topology.hosts) > 1 && node < len(p.topology.places) {
		// Each segment gets its part by size, so that all finish together. A longer path holds more.
		at := p.topology.places[node]
		leaders := min(p.stripes, len(p.topology.hosts[at.host][at.block]))
		step.Window = float64(step.End-step.Start) / float64(p.call.total()) * float64(leaders*tree.hops())
	}
	return step, true
}

// nameTensors says where a node's data for a segment is. focus is the member whose result or data the segment is.
func (p *Plan) nameTensors(step *Step, node, focus int) {
	if node >= len(p.topology.places) {
		return
	}
	step.Input, step.Output = 0, 0
	switch p.call.Kind {
	case ReduceScatter:
		step.Input = focus
	case AllGather:
		step.Output = focus
	}
	switch {
	case node == focus || p.call.Kind == AllReduce:
	case p.Climbs:
		step.Output = None
	default:
		step.Input = None
	}
}

// tree also returns the member that the segment is for, or from.
func (p *Plan) tree(segment int) (_ tree, focus int) {
	t, turn := p.topology, segment
	focus = p.call.Root
	if p.call.Slots != nil {
		focus, turn = segment, 0
	}
	switch owned := p.owners * p.stripes; {
	case p.flat:
		return t.star(focus), focus
	case p.call.Kind == AllReduce && segment < owned:
		return t.toHost(p.shape, segment/p.stripes, segment%p.stripes), None
	case p.call.Kind == AllReduce:
		servers := t.servers[(segment-owned)/p.perServer]
		return t.toServer(servers[(segment-owned)%len(servers)], (segment-owned)%p.stripes), None
	case p.Climbs && len(t.hosts) == 1 && len(t.hosts[0]) > 1:
		// Rank order ends in the last block, so the result goes back from there.
		return t.toHost(p.shape, 0, (t.places[focus].index+turn)%t.stripes), focus
	}
	return t.toMember(p.shape, focus, turn), focus
}

func (p *Plan) extent(segment int) (start, end int) {
	if p.call.Slots != nil {
		return 0, p.call.Slots[segment]
	}
	return p.boundary(segment), p.boundary(segment + 1)
}

// boundary is where a segment starts.
func (p *Plan) boundary(segment int) int {
	var fraction float64
	switch owned := p.owners * p.stripes; {
	case segment == p.Segments:
		return p.call.Bytes
	case segment < owned:
		fraction = (1 - p.served) * float64(segment) / float64(owned)
	default:
		// The conversion keeps a compiler from fusing the operations, which would round differently on some CPUs.
		fraction = 1 - p.served + float64(p.served*float64(segment-owned)/float64(p.Segments-owned))
	}
	return min(p.call.Bytes, (int(fraction*float64(p.call.Bytes))+Alignment-1)&-Alignment)
}

// total is the size of all the slots, or of the one tensor.
func (c *Call) total() int {
	bytes := c.Bytes
	for _, slot := range c.Slots {
		bytes += slot
	}
	return bytes
}

func (c *Call) largest() int {
	if c.Slots != nil {
		return slices.Max(c.Slots)
	}
	return c.Bytes
}

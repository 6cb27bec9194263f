package main

import (
	"container/heap"
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core/collective/schedule"
)

// Setup is an all-reduce of float32 on some cluster.
type Setup struct {
	Hosts          int `json:"hosts"`
	WorkersPerHost int `json:"workers_per_host"`
	// ServingHosts each run as many servers as a host has workers.
	ServingHosts int `json:"serving_hosts"`
	Bytes        int `json:"bytes"`
	// Megabits is each link's rate, or 0 for no limit. Delay is the seconds from one host to another.
	Megabits float64 `json:"megabits"`
	Delay    float64 `json:"delay"`
	// BurstBytes is what an emulated link lets through at once after a pause.
	BurstBytes int `json:"burst_bytes"`
	// Cores are shared by all the nodes of an emulated cluster. With 0 each node has its own.
	Cores int `json:"cores"`
}

// Costs are the model's parameters. Times are seconds of one core.
type Costs struct {
	// Efficiency is the part of a link's rate that is left for data, after headers and acknowledgements.
	Efficiency float64 `json:"efficiency"`
	Call       float64 `json:"call"`
	// Frame and the bytes' costs are paid by each end.
	Frame       float64 `json:"frame"`
	NetworkByte float64 `json:"network_byte"`
	LocalByte   float64 `json:"local_byte"`
	// Wake is what a frame of agreement costs more where nodes outnumber cores, and so sleep between frames.
	Wake float64 `json:"wake"`
}

// These mirror how a TCP link sizes its window, and how the executor uses that.
const (
	headerBytes                   = 64
	minWindowBytes, maxQueueBytes = 256 << 10, 4 << 20
	queueSeconds, windowShare     = 0.02, 0.6
	minWindowChunks               = 2
	hostWindowBytes               = 2 << 20
)

type event struct {
	at     float64
	number int
	happen func()
}

type events []event

func (e events) Len() int      { return len(e) }
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e events) Less(i, j int) bool {
	return e[i].at < e[j].at || e[i].at == e[j].at && e[i].number < e[j].number
}
func (e *events) Push(item any) { *e = append(*e, item.(event)) }
func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

// cluster has the resources, each of which serves one frame at a time. A slice has the time at which each is next free.
type cluster struct {
	Setup
	Costs
	now       float64
	queue     events
	scheduled int

	nodes, cores    []float64
	egress, ingress []float64 // by host
}

func (c *cluster) hostOf(node int) int { return node / c.WorkersPerHost }

func (c *cluster) at(time float64, happen func()) {
	c.scheduled++
	heap.Push(&c.queue, event{time, c.scheduled, happen})
}

// compute has a node work for some seconds, once it and a core are free.
func (c *cluster) compute(node int, seconds float64, then func()) {
	start := max(c.now, c.nodes[node])
	if c.Cores > 0 {
		core := slices.Index(c.cores, slices.Min(c.cores))
		start = max(start, c.cores[core])
		c.cores[core] = max(c.now, c.cores[core]) + seconds
	}
	c.nodes[node] = start + seconds
	c.at(c.nodes[node], then)
}

func (c *cluster) wake(node int, then func()) {
	if c.Cores == 0 || len(c.nodes) <= c.Cores {
		then()
		return
	}
	c.compute(node, c.Wake, then)
}

// send passes a frame through the sender's core, both hosts' links, and the receiver's core.
func (c *cluster) send(from, to, bytes int, arrive func()) {
	source, target := c.hostOf(from), c.hostOf(to)
	if source == target {
		work := c.Frame + float64(bytes)*c.LocalByte
		c.compute(from, work, func() { c.compute(to, work, arrive) })
		return
	}
	work, wire, saved := c.Frame+float64(bytes)*c.NetworkByte, 0.0, 0.0
	if c.Megabits > 0 {
		wire, saved = float64(headerBytes+bytes)/c.rate(), float64(c.BurstBytes)/c.rate()
	}
	// pass returns when a link has carried the frame. An idle link saves up time for a burst.
	pass := func(free *float64) float64 {
		*free = max(c.now-saved, *free) + wire
		return *free
	}
	c.compute(from, work, func() {
		start := pass(&c.egress[source]) - wire
		// Packets are small, so a frame enters the receiver's link while it is still leaving the sender's.
		c.at(max(c.now, start)+c.Delay, func() {
			c.at(max(c.now, pass(&c.ingress[target])), func() { c.compute(to, work, arrive) })
		})
	})
}

// rate is a link's, in bytes of data a second.
func (c *cluster) rate() float64 { return c.Megabits * 1e6 / 8 * c.Efficiency }

// windowBytes is what a node may have on its way over some links to other hosts.
func (c *cluster) windowBytes(links int) float64 {
	if links == 0 {
		return hostWindowBytes
	}
	rate := 1 / (2 * c.NetworkByte)
	if c.Megabits > 0 {
		rate = min(rate, c.rate()/float64(c.WorkersPerHost))
	}
	rate /= float64(links)
	return windowShare * float64(links) * max(minWindowBytes, 4*rate*c.Delay+min(rate*queueSeconds, maxQueueBytes))
}

// job runs calls back to back, from the product's own schedules.
type job struct {
	*cluster
	rounds [][]schedule.Round // by member
	// plan is nil if the data goes with the rounds.
	plan  *schedule.Plan
	calls [][]part // by call, then by node
	ended float64
}

// part is one node's state in one call.
type part struct {
	job        *job
	call, node int
	// round is the one that it has entered, from 1. heard has the members whose offers have come.
	round int
	heard map[int]bool

	flows      map[int]*flow // by segment; nil until it has agreed
	early      []func()
	unresolved int
}

type flow struct {
	*part
	schedule.Step
	chunks, window int
	// arrived counts the children's contributions to each chunk that has not been folded.
	arrived        map[int]int
	sent, resolved int
}

// Seconds is the mean time of some calls.
func Seconds(setup Setup, costs Costs, calls int) float64 {
	members, nodes := setup.Hosts*setup.WorkersPerHost, (setup.Hosts+setup.ServingHosts)*setup.WorkersPerHost
	j := &job{cluster: &cluster{
		Setup: setup, Costs: costs, nodes: make([]float64, nodes), cores: make([]float64, setup.Cores),
		egress: slices.Repeat([]float64{-1}, nodes), ingress: slices.Repeat([]float64{-1}, nodes),
	}}
	hosts := make([]string, nodes)
	for node := range hosts {
		hosts[node] = strconv.Itoa(j.hostOf(node))
	}
	topology := schedule.NewTopology(hosts[:members], hosts[members:], false)
	if call := (schedule.Call{Kind: schedule.AllReduce, Bytes: setup.Bytes, Widening: 1}); !topology.Carries(call) {
		j.plan = topology.Plan(call)
	}
	for call := range calls {
		j.calls = append(j.calls, make([]part, nodes))
		for node := range nodes {
			j.calls[call][node] = part{job: j, call: call, node: node, heard: map[int]bool{}}
			if node >= members && j.plan != nil {
				j.calls[call][node].transfer()
			}
		}
	}
	for member := range members {
		j.rounds = append(j.rounds, topology.Rounds(member))
		j.calls[0][member].start()
	}
	for len(j.queue) > 0 {
		next := heap.Pop(&j.queue).(event)
		j.now = next.at
		next.happen()
	}
	return j.ended / float64(calls)
}

func (p *part) start() { p.job.compute(p.node, p.job.Call, p.enterRound) }

func (p *part) enterRound() {
	j, bytes := p.job, 0
	if j.plan == nil {
		bytes = j.Bytes
	}
	for _, member := range j.rounds[p.node][p.round].To {
		other := &j.calls[p.call][member]
		j.send(p.node, member, bytes, func() {
			j.wake(member, func() {
				other.heard[p.node] = true
				other.advance()
			})
		})
	}
	p.round++
	p.advance()
}

func (p *part) advance() {
	rounds := p.job.rounds[p.node]
	missing := func(member int) bool { return member != p.node && !p.heard[member] }
	switch {
	case p.round == 0 || slices.ContainsFunc(rounds[p.round-1].From, missing):
	case p.round < len(rounds):
		p.enterRound()
	case p.job.plan == nil:
		p.finish()
	default:
		p.transfer()
	}
}

func (p *part) finish() {
	j := p.job
	j.ended = j.now
	if p.node < len(j.rounds) && p.call+1 < len(j.calls) {
		j.calls[p.call+1][p.node].start()
	}
}

func (p *part) transfer() {
	j, steps, distant := p.job, p.job.plan.Steps(p.node), map[int]bool{}
	for _, step := range steps {
		for _, edge := range append(slices.Clip(step.Children), step.Parent) {
			if edge.Node >= 0 && j.hostOf(edge.Node) != j.hostOf(p.node) {
				distant[edge.Node] = true
			}
		}
	}
	p.flows = map[int]*flow{}
	var leaves []*flow
	for _, step := range steps {
		f := &flow{part: p, Step: step, chunks: (step.End - step.Start + j.plan.ChunkBytes - 1) / j.plan.ChunkBytes, arrived: map[int]int{}}
		p.flows[step.Segment] = f
		p.unresolved += f.chunks
		if len(step.Children) == 1 {
			f.window = max(minWindowChunks, int(j.windowBytes(len(distant))*step.Window/float64(j.plan.ChunkBytes)+0.5))
			leaves = append(leaves, f)
		}
	}
	// A loop fills one link after another, and the leaves of a link take turns.
	for len(leaves) > 0 {
		parent := leaves[0].Parent.Node
		leaves = slices.DeleteFunc(leaves, func(f *flow) bool { return f.Parent.Node == parent && !f.contribute() })
	}
	for _, arrive := range p.early {
		arrive()
	}
}

// pass sends a chunk to the same flow on another node.
func (f *flow) pass(node, chunk int, arrive func(*flow, int)) {
	j, other := f.job, &f.job.calls[f.call][node]
	take := func() { arrive(other.flows[f.Segment], chunk) }
	j.send(f.node, node, min(j.plan.ChunkBytes, f.End-f.Start-chunk*j.plan.ChunkBytes), func() {
		if other.flows == nil {
			other.early = append(other.early, take)
		} else {
			take()
		}
	})
}

// contribute sends a leaf's next chunk, if its window has room. Any other flow has no window.
func (f *flow) contribute() bool {
	if f.sent == f.chunks || f.sent-f.resolved >= f.window || f.window == 0 {
		return false
	}
	f.pass(f.Parent.Node, f.sent, (*flow).takeContribution)
	f.sent++
	return true
}

func (f *flow) takeContribution(chunk int) {
	expected := len(f.Children)
	if f.Input != schedule.None {
		expected--
	}
	if f.arrived[chunk]++; f.arrived[chunk] < expected {
		return
	}
	delete(f.arrived, chunk)
	if f.Parent.Node == schedule.None {
		f.takeResult(chunk)
	} else {
		f.pass(f.Parent.Node, chunk, (*flow).takeContribution)
	}
}

func (f *flow) takeResult(chunk int) {
	for _, child := range f.Children {
		if child.Node != schedule.Own && !child.OneWay {
			f.pass(child.Node, chunk, (*flow).takeResult)
		}
	}
	if f.Circles && f.After != schedule.None {
		f.pass(f.After, chunk, (*flow).takeResult)
	}
	f.resolved++
	f.contribute()
	if f.unresolved--; f.unresolved == 0 {
		f.finish()
	}
}

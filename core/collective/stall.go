package collective

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/wire"
)

// Once data moves, every member has made the call, and a frozen node stops its neighbors, who stop theirs. The waits
// form cycles, so the way to find that node is that it alone does not answer. A member whose wait is being looked
// into starts a wave of probes. Each node answers a probe at once, and passes each wave once to those that it waits
// for. News of a silent node goes back to all who have asked. Waves are numbered, which keeps both from circling.

const (
	// silentAfter is how long a probe may go unanswered. It is over a tick, so that a busy node is not blamed.
	silentAfter = 400 * time.Millisecond
	// forgetAfter is how long a question or a silence stands if no wave renews it.
	forgetAfter = 750 * time.Millisecond
)

// stall is what a node has learnt about transfers that stand still. Its maps are by node ID.
type stall struct {
	wave     int
	passedAt time.Time
	probed   map[int]time.Time // and not answered since
	askers   map[int]time.Time
	silent   map[int]silence
}

// silence was last seen in a wave, which this node heard of at some time.
type silence struct {
	wave    int
	heardAt time.Time
}

func (g *Group) stalled() *stall {
	if g.stall == nil {
		g.stall = &stall{probed: map[int]time.Time{}, askers: map[int]time.Time{}, silent: map[int]silence{}}
	}
	return g.stall
}

// holdingUp lists the nodes that a transfer waits for: the silent ones if any are known, or else its neighbors.
// If asks is set it probes for the next time. A frame's handler must not call it.
func (g *Group) holdingUp(t *transfer, asks bool) []int {
	if now := g.node.Now(); asks && now.Sub(g.stalled().passedAt) >= askInterval {
		g.stall.wave++
		g.stall.passedAt = now
		g.passWave()
	}
	if silent := g.stall.silentAt(g.node.Now()); len(silent) > 0 {
		return silent
	}
	return t.neighbors()
}

func (s *stall) silentAt(now time.Time) (nodes []int) {
	if s == nil {
		return nil
	}
	for node, last := range s.silent {
		if now.Sub(last.heardAt) < forgetAfter {
			nodes = append(nodes, node)
		}
	}
	slices.Sort(nodes)
	return nodes
}

// suspect reports whether the silence is news.
func (s *stall) suspect(node, wave int, now time.Time) bool {
	isNews := wave > s.silent[node].wave
	if isNews {
		s.silent[node] = silence{wave, now}
	}
	return isNews
}

// blockers are the nodes that this one waits for. A neighbor may still be waiting for the last offer of the stalled call.
func (g *Group) blockers() (nodes []int) {
	for _, running := range g.running {
		nodes = append(nodes, running.neighbors()...)
	}
	for _, queues := range g.matchers {
		if queues.offered == 0 {
			continue
		}
		for _, index := range g.missing(queues, len(g.peers.rounds), 0) {
			nodes = append(nodes, g.customer.Members[g.peers.inputs[index].member])
		}
	}
	slices.Sort(nodes)
	return slices.DeleteFunc(slices.Compact(nodes), func(node int) bool { return g.node.Departure(g.id, node) != nil })
}

func (g *Group) passWave() {
	s, now, isNews := g.stall, g.node.Now(), false
	for _, node := range g.blockers() {
		if since, open := s.probed[node]; !open {
			s.probed[node] = now
			g.node.Loop.Peer(node).Post(&wire.Frame{Header: g.header(kindProbe, 0), Meta: wire.Fields(nil).Int(s.wave)})
		} else if now.Sub(since) > silentAfter {
			isNews = s.suspect(node, s.wave, now) || isNews
		}
	}
	if isNews {
		g.tellAskers()
	}
}

func (g *Group) takeProbe(from *loop.Peer, frame *wire.Frame) error {
	s, reader := g.stalled(), wire.Read(frame.Meta)
	wave := reader.Int(math.MaxInt32)
	if reader.Err() != nil {
		return reader.Err()
	}
	s.askers[from.ID] = g.node.Now()
	g.reportSilence(from.ID)
	if wave > s.wave {
		s.wave, s.passedAt = wave, g.node.Now()
		g.node.Loop.Defer(g.passWave) // It takes the other loops' locks.
	}
	return nil
}

func (g *Group) tellAskers() {
	s, now := g.stall, g.node.Now()
	maps.DeleteFunc(s.askers, func(_ int, asked time.Time) bool { return now.Sub(asked) >= forgetAfter })
	for _, asker := range slices.Sorted(maps.Keys(s.askers)) {
		g.reportSilence(asker)
	}
}

func (g *Group) reportSilence(to int) {
	s := g.stall
	nodes := s.silentAt(g.node.Now())
	nodes = nodes[:min(len(nodes), maxNamed/2)]
	waves := make([]int, len(nodes))
	for i, node := range nodes {
		waves[i] = s.silent[node].wave
	}
	g.node.Loop.Peer(to).Post(&wire.Frame{Header: g.header(kindSilence, 0), Meta: wire.Fields(nil).Int(s.wave).Ints(nodes).Ints(waves)})
}

func (g *Group) takeSilence(from *loop.Peer, frame *wire.Frame) error {
	s, reader := g.stalled(), wire.Read(frame.Meta)
	wave, nodes, waves := reader.Int(math.MaxInt32), reader.Ints(len(g.node.Roster.Contacts)-1), reader.Ints(math.MaxInt32)
	if reader.Err() != nil || len(nodes) != len(waves) {
		return wire.Malformed("an answer to a probe is cut short")
	}
	delete(s.probed, from.ID)
	s.silent[from.ID] = silence{wave: max(s.wave, s.silent[from.ID].wave)}
	isNews := false
	for i, node := range nodes {
		isNews = node != g.node.ID && s.suspect(node, waves[i], g.node.Now()) || isNews
	}
	if isNews {
		g.tellAskers()
	}
	// The other has seen a later wave, and would not pass on those that this node starts.
	if wave > s.wave {
		s.wave = wave
		g.node.Loop.Defer(g.passWave)
	}
	return nil
}

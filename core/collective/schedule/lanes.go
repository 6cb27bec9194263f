package schedule

const (
	// laneBytes is the least data that is worth waking another loop for.
	laneBytes = 1 << 20
	// maxLaneLinks bounds the links that a plan's further lanes add to a member's, other than to serving hosts.
	maxLaneLinks = 16
)

// Lanes is over how many loops of each node the plan runs, if every node has that many loops. A lane takes the same
// run of a segment's chunks on every node, through the same tree. So the number of lanes changes no bit of a result.
func (p *Plan) Lanes(loops int) int {
	if loops < 2 || len(p.topology.hosts)+len(p.topology.servers) < 2 {
		return 1
	}
	lanes := min(loops, 1+maxLaneLinks/max(1, p.neighbors()))
	if p.call.Kind == AllToAll {
		return lanes // Only the two ends of a pair know its size.
	}
	return max(1, min(lanes, p.call.total()/laneBytes))
}

// neighbors is about how many members one exchanges data with.
func (p *Plan) neighbors() int {
	t := p.topology
	if p.flat || p.call.Kind == AllToAll {
		return len(t.places) - 1
	}
	if p.served == 1 {
		return t.hostNeighbors
	}
	return t.hostNeighbors + p.shape.degree()
}

// Lane cuts steps down to one lane's part of each, and leaves out those in which it has none. Lane 0 has a part of every step.
func (p *Plan) Lane(steps []Step, lane, lanes int) (parts []Step) {
	if lanes == 1 {
		return steps
	}
	for _, step := range steps {
		bytes := step.End - step.Start
		chunks := divideUp(bytes, p.ChunkBytes)
		sharing := min(lanes, chunks)
		if p.call.Kind == AllToAll {
			sharing = max(1, min(lanes, bytes/laneBytes))
		}
		if lane < sharing {
			own := span{0, chunks}.part(lane, sharing)
			step.Start += own.start * p.ChunkBytes
			step.End = min(step.End, step.Start+own.size*p.ChunkBytes)
			parts = append(parts, step)
		}
	}
	return parts
}

package schedule

// tree joins the nodes that one segment passes through. In each block the members hang from the stripe's leader. A host's
// leaders form a chain that ends at its gateway, and the shape joins the gateways.
type tree struct {
	*Topology
	// shape is nil if every gateway hangs from top, which is then a server.
	shape  shape
	stripe int
	// The root is the gateway of rootHost, which is in rootBlock, unless top is above that.
	rootHost, rootBlock int
	top                 int
	// flat hangs every member from top, in rank order.
	flat bool
}

// toHost has a host's gateway as its root. That is in its last block, so the host's members are folded in rank order.
func (t *Topology) toHost(shape shape, host, stripe int) tree {
	return tree{Topology: t, shape: shape, stripe: stripe, rootHost: host, rootBlock: len(t.hosts[host]) - 1, top: None}
}

func (t *Topology) toServer(server, stripe int) tree {
	return tree{Topology: t, stripe: stripe, rootHost: None, top: server}
}

// toMember takes the stripes in turn, starting with the one that the member leads.
func (t *Topology) toMember(shape shape, member, turn int) tree {
	at := t.places[member]
	made := tree{Topology: t, shape: shape, stripe: (at.index + turn) % t.stripes, rootHost: at.host, rootBlock: at.block, top: None}
	if made.gateway(at.host) != member {
		made.top = member
	}
	return made
}

func (t *Topology) star(member int) tree { return tree{Topology: t, top: member, flat: true} }

func (t *tree) gatewayBlock(host int) int {
	if host == t.rootHost {
		return t.rootBlock
	}
	return len(t.hosts[host]) - 1
}

func (t *tree) gateway(host int) int { return t.hosts[host].leader(t.gatewayBlock(host), t.stripe) }

// has reports whether the node is in the tree.
func (t *tree) has(node int) bool { return node < len(t.places) || node == t.top }

func (t *tree) parent(node int) int {
	if node == t.top {
		return None
	}
	if t.flat {
		return t.top
	}
	at := t.places[node]
	own, gateway := t.hosts[at.host], t.gatewayBlock(at.host)
	switch leader := own.leader(at.block, t.stripe); {
	case node != leader:
		return leader
	case at.block < gateway:
		return own.leader(at.block+1, t.stripe)
	case at.block > gateway:
		return own.leader(at.block-1, t.stripe)
	case t.shape == nil || at.host == t.rootHost:
		return t.top
	}
	return t.gateway(t.shape.parent(t.rootHost, at.host))
}

// sources lists a node's children in the order of folding. A member is among its own.
func (t *tree) sources(node int) (sources []int) {
	switch {
	case node == t.top && t.flat:
		return t.members()
	case node == t.top && t.shape == nil:
		for host := range t.hosts {
			sources = append(sources, t.gateway(host))
		}
		return sources
	case node == t.top:
		return []int{t.gateway(t.rootHost), node}
	case t.flat || node != t.hosts[t.places[node].host].leader(t.places[node].block, t.stripe):
		return []int{node}
	}
	return t.leaderSources(t.places[node])
}

func (t *tree) leaderSources(at place) (sources []int) {
	own, gateway := t.hosts[at.host], t.gatewayBlock(at.host)
	if at.block > 0 && at.block <= gateway {
		sources = append(sources, own.leader(at.block-1, t.stripe))
	}
	for _, member := range own[at.block] {
		if member != t.top {
			sources = append(sources, member)
		}
	}
	if at.block < len(own)-1 && at.block >= gateway {
		sources = append(sources, own.leader(at.block+1, t.stripe))
	}
	if at.block == gateway && t.shape != nil {
		for _, child := range t.shape.children(t.rootHost, at.host) {
			sources = append(sources, t.gateway(child))
		}
	}
	return sources
}

// circle sends a result on round a ring, if the node is a gateway. Each host then sends to one other and hears from one
// other, so no link is offered more than it carries, and a leaf has its credit after one lap.
func (t *tree) circle(step *Step, node int) {
	host, hosts := t.places[node].host, len(t.hosts)
	if hosts == 2 || node != t.gateway(host) {
		return
	}
	step.Circles, step.Before, step.After = true, None, None
	if host != t.rootHost {
		step.Before = t.gateway((host + hosts - 1) % hosts)
		step.Parent = Edge{Node: step.Parent.Node, OneWay: true}
	}
	if next := (host + 1) % hosts; next != t.rootHost {
		step.After = t.gateway(next)
	}
	for i, child := range step.Children {
		if child.Node != Own && t.places[child.Node].host != host {
			step.Children[i] = Edge{Node: child.Node, OneWay: true}
		}
	}
}

// below follows the path from a member to the root. It reports whether a node is on it, and which node comes before.
func (t *tree) below(node, member int) (before int, found bool) {
	before = None
	for ; member != node && member != None; member = t.parent(member) {
		before = member
	}
	return before, member == node
}

// hops is how many hosts a segment passes on its way to the root, at most.
func (t *tree) hops() int {
	if t.shape == nil {
		return 1
	}
	return max(1, t.shape.depth())
}

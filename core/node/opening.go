package node

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
)

func (n *Node) open(options Options) (*Customer, error) {
	c := &Customer{Node: n, ID: options.ID, Members: options.Ranks, timeout: options.Timeout, settings: options.Settings,
		Elastic: options.Elastic, keyed: options.Keyed, meetings: map[string][]*Meeting{}}
	if err := c.resolveMembers(); err != nil {
		return nil, err
	}
	if err := c.resolveServers(); err != nil {
		return nil, err
	}
	if err := c.resolveLabel(options.Name); err != nil {
		return nil, err
	}
	identity := hashOf(c.Label, c.Members)
	c.Group = hashOf(identity, n.generations[identity])
	n.generations[identity]++
	n.customers[c.Group] = c
	c.Begin(&c.Opened, plainOperation("joining the job"))
	return c, nil
}

func idRange(first, end int) (ids []int) {
	for id := first; id < end; id++ {
		ids = append(ids, id)
	}
	return ids
}

// hashOf is never AllGroups.
func hashOf(parts ...any) uint64 {
	sum := sha256.Sum256(fmt.Appendln(nil, parts...))
	return binary.LittleEndian.Uint64(sum[:]) | 1
}

func (c *Customer) resolveMembers() error {
	settings := c.Node.Config
	ranks := settings.NumWorkers
	if c.Elastic {
		ranks = settings.Ranks()
	}
	if len(c.Members) == 0 {
		c.Members = idRange(0, ranks)
	}
	sorted := slices.Sorted(slices.Values(c.Members))
	if sorted[0] < 0 || sorted[len(sorted)-1] >= ranks || len(slices.Compact(sorted)) < len(c.Members) {
		return status.Errorf(status.Argument, "ranks=%v must be distinct numbers from 0 to %d", c.Members, ranks-1)
	}
	if c.Node.Roster != nil {
		return c.findRank(c.Node.ID)
	}
	if settings.Rank != config.Unset {
		return c.findRank(settings.Rank)
	}
	return nil
}

func (c *Customer) findRank(node int) error {
	c.Rank = slices.Index(c.Members, node)
	if first := c.Node.Config.NumWorkers; node >= first && !c.Elastic {
		return status.Errorf(status.Config, "rank %d is not among the job's first %d workers, so it can open only stores with elastic=True", node, first)
	}
	if c.Rank < 0 {
		return status.Errorf(status.Argument, "this worker, rank %d, is not among ranks=%v; only members create the store", node, c.Members)
	}
	return nil
}

// founders counts the members that the job formed with.
func (c *Customer) founders() (count int) {
	for _, member := range c.Members {
		if member < c.Node.Config.NumWorkers {
			count++
		}
	}
	return count
}

func (c *Customer) resolveServers() error {
	settings := c.Node.Config
	switch copies := settings.Size().Copies(c.spec()); {
	case !c.keyed && settings.ExpectsReplicas():
		// Servers come and go in such a job, so its collectives use none.
	case settings.NumServers > 0:
		c.Servers = idRange(settings.Ranks(), settings.Ranks()+settings.NumServers)
	case c.Elastic && (copies == 1 || c.founders() < scheduler.MinServingMembers):
		return status.Errorf(status.Config, "elastic=True needs dedicated servers, or else at least %d workers and 2 replicas, so that losing a "+
			"worker loses no state; start the job with a server, as in `gradwire launch -s 1`", scheduler.MinServingMembers)
	case copies > c.founders():
		return status.Errorf(status.Config, "GRADWIRE_REPLICAS=%d needs as many places for copies, but a store on ranks=%v has only its members; "+
			"lower it, or start the job with dedicated servers", copies, c.Members)
	case c.keyed:
		c.Servers = c.Members
	}
	return nil
}

// Reducers are the dedicated servers that the group's collectives may use. Opened must have succeeded.
func (c *Customer) Reducers() []int {
	if c.replicated || c.Node.Config.NumServers == 0 {
		return nil
	}
	return c.Servers
}

// AvoidsReducers reports whether this node has seen a replicated store, so that servers may come and go.
func (c *Customer) AvoidsReducers() bool { return c.Node.mapped }

// NeedReducers says that a collective uses them until ReleaseReducers. At any other time, a group without keys
// outlives them in a replicated job.
func (c *Customer) NeedReducers() {
	if c.reductions++; c.reductions == 1 && c.Node.mapped {
		c.checkPeers()
	}
}

// ReleaseReducers undoes one NeedReducers.
func (c *Customer) ReleaseReducers() { c.reductions-- }

func (c *Customer) spec() *scheduler.GroupSpec {
	return &scheduler.GroupSpec{Label: c.Label, Settings: c.settings, Members: c.Members, Servers: c.Servers, Keyed: c.keyed, Elastic: c.Elastic}
}

func (c *Customer) resolveLabel(name string) error {
	n := c.Node
	if name != "" {
		c.ID = config.Unset
		c.Label = fmt.Sprintf("group %q", name)
		return nil
	}
	holder := func(id int64) *Customer {
		for _, other := range n.customers {
			if other.ID == id && other.closing == nil {
				return other
			}
		}
		return nil
	}
	whole := func(customer *Customer) bool { return customer.founders() == n.Config.NumWorkers }
	counted := c.ID == config.Unset
	if counted {
		if !whole(c) {
			return status.Errorf(status.Argument, "a store on ranks=%v needs a customer_id, since the other workers do not count it", c.Members)
		}
		// Only an ID that all workers hold may be skipped, or they would count differently.
		for c.ID = n.nextCustomerID; holder(c.ID) != nil && whole(holder(c.ID)); {
			c.ID++
		}
	}
	if c.ID < 0 {
		return status.Errorf(status.Argument, "customer_id=%d is negative", c.ID)
	}
	if holder(c.ID) != nil {
		return status.Errorf(status.Argument, "customer_id=%d is already open on this worker; close that store, or pass another customer_id", c.ID)
	}
	if counted {
		n.nextCustomerID = c.ID + 1
	}
	c.Label = fmt.Sprintf("store %d", c.ID)
	return nil
}

// announce opens the group at the scheduler. A customer that ended before the job formed does so too, and leaves.
func (c *Customer) announce() {
	n := c.Node
	if err := c.findRank(n.ID); err != nil {
		c.Fail(err)
	} else {
		c.announced = true
		c.awaitsMap = n.Roster.Copies(c.spec()) > 1
		n.channel.Send(scheduler.Message{Kind: scheduler.Open, Group: c.Group, Spec: c.spec()})
	}
	if c.abandoned {
		c.leave()
	} else if !c.awaitsMap {
		c.completeOpening()
	}
}

func (c *Customer) completeOpening() {
	if c.failure == nil && !c.abandoned {
		c.checkPeers()
		c.Opened.Complete(c.refusal)
	}
}

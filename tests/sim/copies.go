package sim

import (
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/kvstore/server"
)

// copies follows what the scheduler says of where state is kept. That tells which losses the job must survive.
// The checks here keep the scheduler from making its own task easier.
type copies struct {
	*world
	holders map[int]*process // by node ID
	// checked is the last map that was the latest at rest.
	latest, checked *scheduler.Map
	// keepers has each partition's primary and backups, as the latest map was made.
	keepers [][]*process
	// full says that nothing is being filled, and that no copy is on a process which is as good as lost.
	full      bool
	dissolved bool
	// wipedAt is the event by which every copy of some partition had crashed, or 0.
	wipedAt int
}

func (c *copies) epoch() uint32 {
	if c.latest == nil {
		return 0
	}
	return c.latest.Epoch
}

// observe takes each message of the scheduler's as it is made, with the first process that it is for.
func (c *copies) observe(message scheduler.Message, to *process) {
	switch {
	case message.Kind == scheduler.Welcome:
		c.welcome(to, message.Node)
	case message.Kind == scheduler.Lost:
		c.drop(c.holders[message.Node], message.Failure)
	case message.Kind == scheduler.Dissolved:
		c.dissolved = true
	case message.Kind == scheduler.Remapped && (c.latest == nil || message.Map.Version > c.latest.Version):
		if next, err := message.Map.Apply(c.latest); err != nil {
			c.fail("the scheduler's map is malformed: %v", err)
		} else {
			c.remap(next)
		}
	}
}

func (c *copies) welcome(p *process, id int) {
	if c.holders == nil {
		c.holders = map[int]*process{}
	}
	if p.role == config.Server && (c.holders[id] != nil || id >= c.size.Workers+c.size.Servers) {
		c.note(p, "server joins")
	}
	p.id = id
	c.holders[id] = p
}

func (c *copies) drop(p *process, cause error) {
	if p == nil || p.dropped {
		return
	}
	p.dropped = true
	// A server that is told to drain stops even if it has nobody to hand over to.
	if p.condemned || p.suspect || p.draining && len(c.places()) == 0 {
		p.writeOff()
	}
	c.require(p.mayBeDropped() || !c.elastic && c.anyDeparted(), "the scheduler drops %v for no reason: %v", p, cause)
}

func (c *copies) remap(next *scheduler.Map) {
	if c.transcript != nil {
		c.log("MAP %s", describeMap(next))
	}
	keepers := make([][]*process, len(next.Partitions))
	for number, partition := range next.Partitions {
		for _, held := range partition.Copies()[:1+len(partition.Backups)] {
			keepers[number] = append(keepers[number], c.holders[held.Node])
		}
		if c.latest != nil {
			kept := len(slices.DeleteFunc(slices.Clone(c.keepers[number]), func(p *process) bool { return p.writtenOff || p.dropped || p.exited }))
			if least := min(kept, c.replicas, len(c.places())); len(keepers[number]) < least {
				c.fail("partition %d goes from %v to %v, and could have kept %d copies", number, c.keepers[number], keepers[number], least)
			}
		}
	}
	c.latest, c.keepers = next, keepers
	c.assess()
}

// places lists the processes that could take a copy.
func (c *copies) places() []*process {
	return slices.DeleteFunc(slices.Clone(c.processes), func(p *process) bool {
		return !p.serves() || c.holders[p.id] != p || p.exited || p.writtenOff || p.dropped || p.draining || p.role == config.Worker && !c.isMember(p)
	})
}

func (c *copies) isMember(p *process) bool {
	return slices.ContainsFunc(c.workers, func(t *trainer) bool { return t.process == p && !t.leaving && t.joined })
}

// needsAnyOf reports whether some state has all of its copies on processes that are gone.
func (c *copies) needsAnyOf(gone func(*process) bool) bool {
	if c.latest == nil {
		return slices.ContainsFunc(c.processes, func(p *process) bool { return p.serves() && c.holders[p.id] == p && gone(p) })
	}
	return slices.ContainsFunc(c.keepers, func(keepers []*process) bool {
		return !slices.ContainsFunc(keepers, func(p *process) bool { return !gone(p) })
	})
}

// update follows a new map, or a loss.
func (c *copies) update() {
	if c.latest == nil {
		return
	}
	c.full = c.phase() == steady
	if c.wipedAt == 0 && !c.dissolved && !c.isFilling() && c.needsAnyOf(func(p *process) bool { return p.crashed }) {
		c.wipedAt = c.events
	}
}

const steady = "a steady job"

func (c *copies) isFilling() bool {
	return slices.ContainsFunc(c.latest.Partitions, func(partition scheduler.Partition) bool { return len(partition.Learners) > 0 })
}

// phase names what the job is in the middle of.
func (c *copies) phase() string {
	anyKeeper := func(is func(*process) bool) bool {
		return slices.ContainsFunc(c.keepers, func(keepers []*process) bool { return slices.ContainsFunc(keepers, is) })
	}
	switch {
	case c.latest == nil:
		return steady
	case anyKeeper(func(p *process) bool { return p.condemned || p.writtenOff }):
		return "before a verdict"
	case anyKeeper(func(p *process) bool { return p.draining }):
		return "during a drain"
	case c.isFilling():
		return "during a fill"
	}
	return steady
}

// checkAtRest requires a job that has had all the time it needs to have its copies again.
func (c *copies) checkAtRest() {
	if c.latest == nil || c.dissolved || c.doomed || !c.elastic && c.anyDeparted() || !slices.ContainsFunc(c.workers, (*trainer).lingers) {
		return
	}
	// A cut that nothing has needed to cross yet can hold up a server that the scheduler has no reason to drop.
	if slices.ContainsFunc(c.processes, func(p *process) bool { return c.holders[p.id] == p && p.writtenOff && !p.dropped && !p.exited }) {
		return
	}
	c.checkNothingIsKept()
	if c.latest == c.checked {
		return
	}
	c.checked = c.latest
	places := c.places()
	hosts := countHosts(places)
	c.require(!c.isFilling(), "at rest, copies are still being filled\n%s", describeMap(c.latest))
	for number, keepers := range c.keepers {
		switch {
		case slices.ContainsFunc(keepers, func(p *process) bool { return p.exited || p.dropped }):
			c.fail("at rest, partition %d is on %v, of which one is gone", number, keepers)
		case len(keepers) < min(c.replicas, len(places)) || len(keepers) > c.replicas:
			c.fail("at rest, partition %d is on %v, where %v could hold its %d copies", number, keepers, places, c.replicas)
		case countHosts(keepers) < min(2, hosts, len(keepers)):
			c.fail("at rest, partition %d is on %v, which share a host, although %v do not", number, keepers, places)
		}
	}
	for _, p := range c.processes {
		c.require(!p.draining || p.exited || p.writtenOff || len(places) == 0, "at rest, %v has yet to hand over", p)
	}
	for _, p := range places {
		// Keeping a partition's copies on different hosts comes first, so a crowded host may have too few to go round.
		neighbors := slices.DeleteFunc(slices.Clone(places), func(other *process) bool { return other.host != p.host })
		scarce := len(c.keepers)*c.replicas < len(c.holders) || hosts > 1 && len(c.keepers) < len(neighbors)
		c.require(p.role != config.Server || scarce || slices.Contains(c.latest.Servers(), p.id), "at rest, %v holds nothing", p)
	}
	c.checkIdentical()
	if c.latest.Version > 1 {
		c.tally["copies are whole again at rest"]++
	}
}

func (c *copies) checkNothingIsKept() {
	if slices.ContainsFunc(c.workers, func(t *trainer) bool { return !t.lingers() && !t.leaving && !t.exited && !t.dropped }) {
		return
	}
	for _, t := range c.workers {
		c.require(!t.lingers() || t.store.ReplayBytes() == 0, "%v still keeps pushes for replay, when every round has closed", t)
	}
}

func countHosts(processes []*process) int {
	var hosts []int
	for _, p := range processes {
		if !slices.Contains(hosts, p.host) {
			hosts = append(hosts, p.host)
		}
	}
	return len(hosts)
}

func (c *copies) checkIdentical() {
	prints := map[scheduler.Copy]map[int]uint64{}
	for _, id := range c.latest.Servers() {
		p := c.holders[id]
		for index := 0; !p.exited && index < len(p.node.Sites()); index++ {
			p.node.Sites()[index].Loop.Do(func() {
				prints[scheduler.Copy{Node: id, Loop: index}] = p.node.Server(index).(*server.Server).Fingerprints(c.group())
			})
		}
	}
	for number, partition := range c.latest.Partitions {
		for _, backup := range partition.Backups {
			if own, held := prints[backup][number]; !held || own != prints[partition.Primary][number] {
				c.fail("at rest, partition %d on %v differs from its primary on %v", number, c.holders[backup.Node], c.holders[partition.Primary.Node])
			}
		}
	}
}

// checkError requires the loss of every copy to be named as that, unless something else may have failed the call first.
func (c *copies) checkError(t *trainer, err error) {
	otherwise := c.control.needsAnyOf(func(p *process) bool { return p.writtenOff }) || !c.elastic && c.anyDeparted()
	if c.latest != nil && !otherwise {
		c.require(strings.Contains(err.Error(), "copy") || strings.Contains(err.Error(), "copies"), "%v is not told that state was lost: %v", t, err)
		c.tally["call fails for the loss of every copy"]++
	}
}

// checkLossWasReported requires an error on every rank that went on after the loss of a partition had become known.
func (c *copies) checkLossWasReported() {
	for _, t := range c.workers {
		missed := c.wipedAt > 0 && t.wokenAt > c.wipedAt && t.failure == nil && !t.writtenOff && !t.closedEarly
		c.require(!missed, "%v ends well, after every copy of a partition was lost", t)
	}
}

// tallySurvival is for a job that has ended well.
func (c *copies) tallySurvival() {
	if c.latest == nil {
		return
	}
	count := func(what string, happened bool) {
		if happened {
			c.tally[what]++
		}
	}
	count("job outlives a server", c.latest.Failovers > 0)
	count("job outlives the scheduler's leader", c.voted && c.faults.leaderLost)
	count("job outlives several servers", c.latest.Failovers > 1)
	count("job outlives a worker that serves", c.latest.Failovers > 0 && c.size.Servers == 0)
	count("job outlives a worker and a server", c.latest.Failovers > 0 && c.size.Servers > 0 && c.anyDeparted())
	for _, p := range c.processes {
		count("server hands over", p.draining && !p.writtenOff && !slices.Contains(c.latest.Servers(), p.id))
	}
}

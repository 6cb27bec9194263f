package node

import (
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/observe/metrics"
	"github.com/gradwire/gradwire/core/scheduler"
)

// handoverDelay is how long a worker that has finished serves on before it asks to hand its copies over.
// At the end of a job the others finish within it, and nothing moves.
const handoverDelay = time.Second

// MapWatcher is a Service, or an Attachment, that follows the maps of replicated groups.
type MapWatcher interface {
	// Remapped says that Site.Map has a new answer for the group. It runs under the loop's lock, once for each map,
	// and after the departures that led to that map. An attachment hears only of those after its customer has opened.
	Remapped(group uint64)
}

// Map is a replicated group's latest. It is nil for a group of one copy, and until the first has come.
func (s *Site) Map(group uint64) *scheduler.Map { return s.maps[group] }

// ReportFilled tells the scheduler that a learner has all that is committed, and that nothing more commits without
// it. A later map lists it as a backup. A report that is stale or repeated does no harm.
func (s *Site) ReportFilled(group uint64, partition int, learner scheduler.Learner) {
	s.Node.channel.Send(scheduler.Message{Kind: scheduler.Filled, Group: group, Partition: partition, Node: learner.Node, Step: learner.Since})
}

// Replicated reports whether the customer's group has a map. It does not change once Opened has succeeded.
func (c *Customer) Replicated() bool { return c.replicated }

// Drain has a dedicated server hand its copies over and leave the job. Done then completes. It takes the lock itself.
func (n *Node) Drain() { n.Loop.Do(n.drain) }

func (n *Node) drain() {
	if n.Roster == nil {
		n.stop(status.Errorf(status.Cancelled, "this server was stopped before it had joined its job"))
		return
	}
	n.channel.Send(scheduler.Message{Kind: scheduler.Drain})
}

// Drain drains each of the process's dedicated servers. One that has no copies to hand over does not wait for the
// scheduler to say so, since whatever stops the server may have stopped that too.
func (p *Process) Drain() {
	p.mutex.Lock()
	nodes := slices.Collect(maps.Keys(p.nodes))
	p.mutex.Unlock()
	for _, node := range nodes {
		if node.Config.Role != config.Server {
			continue
		}
		node.Loop.Do(func() {
			if node.Roster != nil && !node.mapped && node.Config.Replicas <= 1 && !node.IsReplacement(node.ID) {
				node.stop(status.Errorf(status.Cancelled, "%s was stopped, and could not hand its keys over, since the job "+
					"keeps one copy of them; GRADWIRE_REPLICAS=2 would let it", node.Name(node.ID)))
			} else {
				node.drain()
			}
		})
	}
}

func (n *Node) remap(group uint64, update *scheduler.MapUpdate) {
	earlier := n.maps[group]
	next, err := update.Apply(earlier)
	if err != nil {
		n.stop(status.Errorf(status.Internal, "the scheduler's map of %s cannot be used: %v", update.Label, err))
		return
	}
	n.mapped = true
	if earlier != nil {
		n.activity.failovers += next.Failovers - earlier.Failovers
		// The grace of a loss is of no use for a server that has been replaced in the map.
		for _, server := range earlier.Servers() {
			if n.lost[server] && n.Loop.Banned(server) == nil {
				n.cutOff(server, n.absent[server])
			}
		}
		if next.Epoch != earlier.Epoch {
			n.Log.Info("a new epoch began", "in", next.Label, "epoch", next.Epoch, "failover", next.Failovers > earlier.Failovers)
		}
	}
	n.eachSite(func(s *Site) {
		s.maps[group] = next
		tellWatchers(s.services, group)
	})
	if c := n.customers[group]; c != nil && c.replicated && !c.abandoned {
		tellWatchers(c.attachments, group)
	}
}

func tellWatchers[T any](candidates []T, group uint64) {
	for _, candidate := range candidates {
		if watcher, watches := any(candidate).(MapWatcher); watches {
			watcher.Remapped(group)
		}
	}
}

// placed ends the opening of a customer that had to ask the scheduler whether it has a map.
func (c *Customer) placed() {
	c.awaitsMap = false
	c.replicated = c.Node.maps[c.Group] != nil
	c.completeOpening()
}

func (n *Node) inReplicatedJob() bool { return n.mapped || n.Config.Replicas > 1 }

// leavesVerdict reports whether the scheduler must choose which end of a broken link to drop, since one end may hold copies.
func (n *Node) leavesVerdict(peer int) bool {
	return n.inReplicatedJob() && (n.Config.NumServers == 0 || max(n.ID, peer) >= n.Roster.Workers)
}

// leastCopies is the fewest in-sync copies that any partition has, of the groups whose maps this node follows.
func (n *Node) leastCopies() int {
	least := 0
	for _, m := range n.maps {
		for _, partition := range m.Partitions {
			if copies := 1 + len(partition.Backups); least == 0 || copies < least {
				least = copies
			}
		}
	}
	return max(least, 1)
}

func (n *Node) collectMapMetrics(page *metrics.Page) {
	if n.mapped {
		page.Add("gradwire_failovers_total", "Epochs that began because a primary was lost.", float64(n.activity.failovers))
	}
	label := func(name string, value int) metrics.Label {
		return metrics.Label{Name: name, Value: strconv.Itoa(value)}
	}
	listed := map[string]bool{}
	for _, group := range slices.Sorted(maps.Keys(n.maps)) {
		m := n.maps[group]
		store := metrics.Label{Name: "store", Value: m.Label}
		if listed[m.Label] { // on other ranks, or opened again
			store.Value += " #" + strconv.FormatUint(group, 16)
		}
		listed[m.Label] = true
		byCopies, learners := map[int]int{}, 0
		for index, partition := range m.Partitions {
			copies := 1 + len(partition.Backups)
			byCopies[min(copies, m.Replicas)]++
			learners += len(partition.Learners)
			if partition.Primary.Node == n.ID {
				page.Add("gradwire_partition_copies", "In-sync copies of a partition that this node leads.", float64(copies), store, label("partition", index))
			}
		}
		for copies := 1; copies <= m.Replicas; copies++ {
			page.Add("gradwire_partitions", "A store's partitions, by their in-sync copies.", float64(byCopies[copies]), store, label("copies", copies))
		}
		page.Add("gradwire_filling_copies", "A store's copies that are being filled.", float64(learners), store)
		page.Add("gradwire_map_epoch", "The epoch of a store's partition map.", float64(m.Epoch), store)
	}
}

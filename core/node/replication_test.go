package node

import (
	"fmt"
	"io"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/observe/survey"
	"github.com/gradwire/gradwire/core/scheduler"
)

// filler is a Server with no keys, so it reports each learner of its partitions as soon as it hears of it.
type filler struct {
	*recorder
	t       *testing.T
	earlier *scheduler.Map
}

func (f *filler) Remapped(group uint64) {
	next := f.Map(group)
	if f.earlier != nil {
		if next.Version != f.earlier.Version+1 {
			f.t.Errorf("loop %d heard version %d after %d", f.Loop.Index, next.Version, f.earlier.Version)
		}
		for _, server := range f.earlier.Servers() {
			if next.Failovers > f.earlier.Failovers && !slices.Contains(next.Servers(), server) && f.Loop.Banned(server) == nil {
				f.t.Errorf("loop %d heard of a failover while it still took frames from node %d", f.Loop.Index, server)
			}
		}
	}
	f.earlier = next
	for index, partition := range next.Partitions {
		for _, learner := range partition.Learners {
			if partition.Primary == (scheduler.Copy{Node: f.Node.ID, Loop: f.Loop.Index}) {
				f.ReportFilled(group, index, learner)
			}
		}
	}
}

// cluster is a job of any shape, whose workers each have one keyed customer.
type cluster struct {
	*job
	elastic   bool
	scheduler *Task
	servers   []*Node
	workers   map[int]*Customer
}

func startCluster(t *testing.T, settings config.Config, elastic bool) *cluster {
	t.Parallel()
	settings.Rendezvous, settings.Token = config.Rendezvous{File: filepath.Join(t.TempDir(), "job")}, "the tests' own token"
	settings.Transport, settings.Connections, settings.Threads = config.TCP, 1, 2
	settings.Timeout, settings.PeerTimeout, settings.LogLevel = patience, patience, slog.LevelError
	c := &cluster{job: &job{t: t, settings: settings}, elastic: elastic, workers: map[int]*Customer{}}
	if settings.NumServers > 0 {
		settings.Role, settings.EmbedsScheduler = config.Scheduler, true
		var err error
		c.scheduler, err = RunScheduler(settings)
		must(t, err)
		t.Cleanup(c.scheduler.Cancel)
	}
	for rank := range settings.NumServers {
		c.servers = append(c.servers, c.startServer(rank, false))
	}
	for rank := range settings.NumWorkers {
		c.startWorker(rank)
	}
	for _, worker := range c.workers {
		must(t, c.wait(&worker.Opened))
	}
	return c
}

func (c *cluster) process() *Process {
	return &Process{Install: func(*Node) {}, InstallServer: func(site *Site) Server {
		return &filler{recorder: installRecorder(site).(*recorder), t: c.t}
	}}
}

func (c *cluster) startServer(rank int, joins bool) *Node {
	settings := c.settings
	settings.Role, settings.Rank, settings.Joins = config.Server, rank, joins
	server, err := c.process().RunServer(settings, nil)
	must(c.t, err)
	c.t.Cleanup(server.Done.Cancel)
	return server
}

func (c *cluster) startWorker(rank int) *Customer {
	settings := c.settings
	settings.Role, settings.Rank, settings.EmbedsScheduler = config.Worker, rank, rank == 0 && settings.NumServers == 0
	options := Options{Keyed: true, Elastic: c.elastic, Timeout: patience}
	must(c.t, c.process().Open(settings, false, options, func(opened *Customer) { c.workers[rank] = opened }))
	c.t.Cleanup(c.workers[rank].Node.Done.Cancel)
	return c.workers[rank]
}

// openGroups gives each worker a group for collectives alone.
func (c *cluster) openGroups() (groups []*Customer) {
	for rank := range c.settings.NumWorkers {
		must(c.t, c.workers[rank].Node.Open(Options{Name: "world", Timeout: patience}, func(opened *Customer) { groups = append(groups, opened) }))
	}
	return groups
}

// settledOn waits until rank 0 has a map with no learners, on these nodes.
func (c *cluster) settledOn(nodes ...int) (current *scheduler.Map) {
	c.t.Helper()
	c.until(fmt.Sprint("the copies are on ", nodes), func() bool {
		worker := c.workers[0]
		worker.Node.Loop.Do(func() { current = worker.Node.Map(worker.Group) })
		return slices.Equal(current.Servers(), nodes) && !slices.ContainsFunc(current.Partitions, func(p scheduler.Partition) bool { return len(p.Learners) > 0 })
	})
	return current
}

func (c *cluster) meet(members ...*Customer) (err error) {
	var meetings []*Meeting
	for _, member := range members {
		member.Node.Loop.Do(func() {
			if refusal := member.Usable(); refusal != nil {
				err = refusal
			} else {
				meetings = append(meetings, member.Meet("a step", Arrival{Name: "step"}))
			}
		})
	}
	for _, meeting := range meetings {
		meeting.Wait(0) // as each member's own thread would
	}
	for i := 0; err == nil && i < len(meetings); i++ {
		err = c.wait(meetings[i])
	}
	return err
}

func (c *cluster) finish(ranks ...int) {
	for _, rank := range ranks {
		c.workers[rank].Node.Loop.Do(c.workers[rank].Node.finish)
	}
	for _, rank := range ranks {
		must(c.t, c.wait(c.workers[rank].Node.Done))
	}
}

func (c *cluster) survey() *survey.Survey {
	arguments := config.Arguments{Rendezvous: c.settings.Rendezvous.String(), Token: c.settings.Token, TimeoutSeconds: patience.Seconds()}
	taken, err := survey.Take(arguments, func(string) string { return "" })
	must(c.t, err)
	return taken
}

func wantError(t *testing.T, err error, code status.Code, text string) {
	t.Helper()
	if status.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want code %d and %q", err, code, text)
	}
}

func TestAJobOutlivesServersThatAreLostAddedAndDrained(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 2, NumServers: 3, Replicas: 2, Metrics: config.Metrics{Host: "127.0.0.1"}}, false)
	groups := c.openGroups()
	if !c.workers[0].Replicated() || c.workers[0].Reducers() != nil || groups[0].Reducers() != nil {
		t.Fatal("the store has no map, or collectives would use its servers")
	}
	c.servers[0].Done.Cancel()
	c.settledOn(3, 4)
	replacement := c.startServer(config.Unset, true)
	c.settledOn(2, 3, 4)
	added := c.startServer(config.Unset, true)
	c.settledOn(2, 3, 4, 5)

	// The added server was in nobody's first roster.
	c.customers[0] = c.workers[0]
	c.until("it has joined", func() bool { return c.stats(added).StoredBytes > 0 })
	c.post(added.Site, 3, 1, "")
	c.post(c.workers[0].Node.Site, 5, 1, "")
	c.until("it has links both ways", func() bool { return len(c.stats(added).Links) >= 4 })

	c.servers[1].Drain()
	must(t, c.wait(c.servers[1].Done))
	last := c.settledOn(2, 4, 5)
	must(t, c.meet(c.workers[0], c.workers[1]))
	must(t, c.meet(groups...))

	taken, stats := c.survey(), c.stats(c.workers[0].Node)
	if store := taken.Stores[0]; taken.Servers != 4 || taken.Nodes[3].State != "drained" || store.Failovers != 1 || store.Copies != 2 ||
		store.Partitions[0].Primary != last.Partitions[0].Primary.Node || stats.Failovers != 1 || stats.Copies != 2 {
		t.Errorf("the survey is %+v, and the stats %+v", taken, stats)
	}
	page := scrape(t, c.workers[0].Node.metricsAddress)
	for _, want := range []string{"gradwire_failovers_total{", `gradwire_partitions{store="store 0",copies="2"`, "gradwire_partition_copies{"} {
		if !strings.Contains(page, want) {
			t.Errorf("the metrics lack %s:\n%s", want, page)
		}
	}
	c.finish(0, 1)
	for _, role := range []*Task{c.scheduler, c.servers[2].Done, replacement.Done, added.Done} {
		must(t, c.wait(role))
	}
}

func scrape(t *testing.T, address string) string {
	conn, err := net.Dial("tcp", address)
	must(t, err)
	defer conn.Close()
	_, _ = io.WriteString(conn, "GET /metrics HTTP/1.1\r\n\r\n")
	page, _ := io.ReadAll(conn)
	return string(page)
}

func TestAGroupThatHasNotUsedTheServersOutlivesThem(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 2, NumServers: 3}, true) // only its store makes it replicated
	groups := c.openGroups()
	must(t, c.meet(groups...))
	c.servers[0].Done.Cancel()
	c.settledOn(3, 4)
	c.servers[1].Drain()
	must(t, c.wait(c.servers[1].Done))
	must(t, c.meet(groups...))
	groups[0].Node.Loop.Do(groups[0].NeedReducers)
	wantError(t, c.meet(groups[0]), status.PeerLost, "server 0")
}

// muted stands for a scheduler that is frozen.
type muted struct{ Channel }

func (muted) Send(scheduler.Message) {}

func TestAServerWithOneCopyStopsWithoutItsScheduler(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 1, NumServers: 2}, false)
	server := c.servers[0]
	c.until("it has joined", func() (joined bool) {
		server.Loop.Do(func() {
			if joined = server.Roster != nil; joined {
				server.channel = muted{server.channel}
			}
		})
		return joined
	})
	(&Process{nodes: map[*Node]struct{}{server: {}}}).Drain()
	wantError(t, c.wait(server.Done), status.Cancelled, "GRADWIRE_REPLICAS")
}

func TestACutBetweenServersDropsOneAndFailsNothing(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 2, NumServers: 3, Replicas: 2}, false)
	reporter := c.servers[0]
	c.until("it has joined", func() bool { return c.stats(reporter).StoredBytes > 0 })
	reporter.Loop.Do(func() { reporter.Loop.Peer(3).Break(io.ErrUnexpectedEOF) })
	wantError(t, c.wait(c.servers[1].Done), status.PeerLost, "dropped this process: server 1")
	c.settledOn(2, 4)
	must(t, c.meet(c.workers[0], c.workers[1]))
}

func TestLosingEveryCopyFailsEveryRank(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 2, NumServers: 2, Replicas: 2}, false)
	c.servers[0].Done.Cancel()
	c.servers[1].Done.Cancel()
	for _, worker := range c.workers {
		wantError(t, c.meet(worker), status.PeerLost, "every copy")
	}
}

func TestWorkersThatServeGrowAndShrink(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 3, MaxWorkers: 5, Replicas: 2}, true)
	first, groups := c.workers[0], c.openGroups()
	first.Node.Loop.Do(func() {
		if len(first.Members) != 5 || len(groups[0].Members) != 3 || !first.Node.Vacated(first.Group, 4) || first.Node.Vacated(first.Group, 2) {
			t.Errorf("the store has members %v, and the group %v", first.Members, groups[0].Members)
		}
	})
	must(t, c.meet(groups...))
	for _, group := range groups {
		must(t, c.wait(group.Close()))
	}
	newcomer := c.startWorker(4)
	must(t, c.wait(&newcomer.Opened))
	c.settledOn(0, 1, 2, 4)
	wantError(t, newcomer.Node.Open(Options{Name: "world"}, nil), status.Config, "only stores with elastic=True")
	if state := c.survey().Nodes[3].State; state != "vacant" {
		t.Errorf("rank 3 is %s", state)
	}
	c.workers[1].Node.Done.Cancel()
	c.settledOn(0, 2, 4)
	c.finish(2)
	c.settledOn(0, 4)
	must(t, c.meet(first))
	c.finish(0, 4)
}

func TestTheWorkerThatStartedTheSchedulerMayLeaveFirst(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 3, Replicas: 2}, true)
	c.finish(0)
	must(t, c.meet(c.workers[1], c.workers[2]))
	c.finish(1)
	must(t, c.meet(c.workers[2]))
	c.finish(2)
}

func TestAHungWorkerIsDroppedAndLearnsWhy(t *testing.T) {
	c := startCluster(t, config.Config{NumWorkers: 4, NumServers: 1, StepTimeout: 500 * time.Millisecond}, true)
	hung, busy := c.workers[1], c.workers[3]
	hung.Node.Loop.Do(func() { hung.Meet("a call that it never waits for", Arrival{Name: "other"}) })
	// Rank 3 is as late, but in a call of another group, which ends only when rank 1 is lost.
	var pair *Customer
	must(t, busy.Node.Open(Options{Name: "pair", Ranks: []int{1, 3}, Timeout: patience}, func(opened *Customer) { pair = opened }))
	busy.Node.Loop.Do(func() {
		pair.Meet("a long call", Arrival{Name: "long"}).Then(func(error) { busy.Meet("a step", Arrival{Name: "step"}) })
	})
	must(t, c.meet(c.workers[0], c.workers[2]))
	must(t, c.meet(c.workers[0], c.workers[2], busy))
	wantError(t, c.wait(c.workers[1].Node.Done), status.PeerLost, "GRADWIRE_STEP_TIMEOUT")
	wantError(t, c.meet(c.workers[1]), status.PeerLost, "its program seems to hang")
	c.finish(0, 2, 3)
	must(t, c.wait(c.scheduler))
}

func TestTheDefaultStepTimeoutLeavesTimeToGoOn(t *testing.T) {
	for timeout, want := range map[int]float64{1800: 1620, 10: 8, 2: 1} {
		if got := (&Customer{Node: new(Node), timeout: time.Duration(timeout) * time.Second}).stepTimeout(); got.Seconds() != want {
			t.Errorf("for a timeout of %d s it is %v", timeout, got)
		}
	}
}

package node

import (
	"fmt"
	"log/slog"
	"maps"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/wire"
)

const patience = 20 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// recorder is a Server that writes down what its loop is told.
type recorder struct {
	*Site
	noKeys
	group  uint64
	frames map[[2]int]int // by the sender's node and loop
	// story is what worker 1 did, without repeats.
	story []string
	pause func()
}

func installRecorder(site *Site) Server {
	r := &recorder{Site: site, frames: map[[2]int]int{}, pause: func() {}}
	site.Loop.Handle(wire.ServiceKeyServer, func(from *loop.Peer, frame *wire.Frame) error {
		r.pause()
		r.group = frame.Group
		r.frames[[2]int{from.ID, from.Loop}]++
		if int(frame.Key) != site.Loop.Index {
			return wire.Malformed("a frame for loop %d reached loop %d", frame.Key, site.Loop.Index)
		}
		if from.ID == 1 {
			r.note(string(frame.Meta))
		}
		return nil
	})
	return r
}

func (r *recorder) note(event string) { r.story = slices.Compact(append(r.story, event)) }

func (r *recorder) Departed(uint64) {
	if r.Vacated(r.group, 1) {
		r.note("departed")
	}
}

func (r *recorder) StoredBytes() int { return 1 << r.Loop.Index }

// job has an elastic group of workers 0 and 1, and a server, which is node 2.
type job struct {
	t         *testing.T
	settings  config.Config
	server    *Node
	customers [2]*Customer
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func (j *job) wait(work Waitable) error {
	j.t.Helper()
	if !work.Wait(patience) {
		j.t.Fatal("a wait never ended")
	}
	return work.Result()
}

func newProcess() *Process { return &Process{Install: func(*Node) {}, InstallServer: installRecorder} }

func startJob(t *testing.T, loops int, transport config.Transport) *job {
	j := &job{t: t, settings: config.Config{
		NumWorkers: 2, NumServers: 1, Rendezvous: config.Rendezvous{File: filepath.Join(t.TempDir(), "job")}, Token: "the tests' own token",
		Transport: transport, Connections: 1, Threads: loops, Timeout: patience, PeerTimeout: patience, LogLevel: slog.LevelError,
	}}
	settings := j.settings
	settings.Role, settings.EmbedsScheduler = config.Scheduler, true
	task, err := RunScheduler(settings)
	must(t, err)
	t.Cleanup(task.Cancel)
	settings.Role, settings.EmbedsScheduler = config.Server, false
	j.server, err = newProcess().RunServer(settings, nil)
	must(t, err)
	t.Cleanup(j.server.Done.Cancel)
	j.startWorker(0)
	j.startWorker(1)
	for _, customer := range j.customers {
		must(t, j.wait(&customer.Opened))
	}
	j.until("the server has joined", func() bool { return len(j.recorders(j.server)) > 0 })
	return j
}

func (j *job) startWorker(rank int) {
	settings := j.settings
	settings.Role, settings.Rank = config.Worker, rank
	must(j.t, newProcess().Open(settings, false, Options{Elastic: true, Timeout: patience}, func(c *Customer) { j.customers[rank] = c }))
	j.t.Cleanup(j.customers[rank].Node.Done.Cancel)
}

func onJobs(t *testing.T, test func(t *testing.T, j *job, loops int)) {
	for loops, transport := range map[int]config.Transport{1: config.Auto, 2: config.Auto, 8: config.TCP} {
		t.Run(fmt.Sprint(loops, " loops"), func(t *testing.T) { test(t, startJob(t, loops, transport), loops) })
	}
}

// recorders returns copies.
func (j *job) recorders(n *Node) (copies []recorder) {
	n.Loop.Do(func() {
		n.eachSite(func(s *Site) {
			r := *s.server.(*recorder)
			r.frames, r.story = maps.Clone(r.frames), slices.Clone(r.story)
			copies = append(copies, r)
		})
	})
	return copies
}

func (j *job) until(what string, holds func() bool) {
	j.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			j.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func (j *job) untilEveryLoop(n *Node, what string, holds func(recorder) bool) {
	j.t.Helper()
	j.until(what, func() bool { return !slices.ContainsFunc(j.recorders(n), func(r recorder) bool { return !holds(r) }) })
}

// post sends count frames to each loop of a node.
func (j *job) post(from *Site, node, count int, text string) {
	from.Loop.Do(func() {
		for i := range count * from.Loops(node) {
			index := i % from.Loops(node)
			header := wire.Header{Service: wire.ServiceKeyServer, Group: j.customers[0].Group, Key: uint32(index)}
			from.Loop.PeerAt(node, index).Post(&wire.Frame{Header: header, Meta: []byte(text)})
		}
	})
}

func (j *job) stats(n *Node) (stats Stats) {
	n.Loop.Do(func() { stats = n.Stats() })
	return stats
}

func TestEveryLoopReachesEveryLoop(t *testing.T) {
	onJobs(t, func(t *testing.T, j *job, loops int) {
		worker := j.customers[0].Node
		for _, site := range j.server.sites {
			j.post(site, j.server.ID, 3, "")
		}
		j.untilEveryLoop(j.server, "the server's own frames arrive", func(r recorder) bool { return len(r.frames) == loops })
		if stats := j.stats(j.server); stats.BytesSent+stats.BytesReceived > 0 || len(stats.Links) > 0 || stats.StoredBytes != 1<<loops-1 {
			t.Errorf("with traffic only within the node: %+v", stats)
		}
		for index := range loops { // both ends of each link dial at once
			j.post(j.server.sites[index], worker.ID, 3, "")
			j.post(worker.sites[index], j.server.ID, 3, "")
		}
		for n, senders := range map[*Node]int{j.server: 2 * loops, worker: loops} {
			j.untilEveryLoop(n, "all frames arrive once", func(r recorder) bool {
				return slices.Equal(slices.Collect(maps.Values(r.frames)), slices.Repeat([]int{3}, senders))
			})
			want := uint64(3 * loops * loops * wire.HeaderBytes)
			if stats := j.stats(n); stats.BytesSent != want || stats.BytesReceived != want || len(stats.Links) != loops*loops {
				t.Errorf("%+v, want %d bytes each way, on a link for each pair of loops", stats, want)
			}
		}
	})
}

func TestALoopStartsOnlyWhenAFrameIsSentToIt(t *testing.T) {
	running := func() int {
		stacks := make([]byte, 1<<20)
		return strings.Count(string(stacks[:runtime.Stack(stacks, true)]), ").driveInBackground(")
	}
	j := startJob(t, 8, config.TCP)
	if count := running(); count != 3 {
		t.Errorf("3 idle nodes run %d loops", count)
	}
	j.post(j.customers[0].Node.Site, j.server.ID, 1, "")
	j.until("the server runs all of its loops", func() bool { return running() == 10 })
}

func TestAMemberDepartsOnEachLoopOnlyAfterItsLastFrame(t *testing.T) {
	onJobs(t, func(t *testing.T, j *job, loops int) {
		slowest := j.server.sites[loops-1]
		slowest.Loop.Do(func() { slowest.server.(*recorder).pause = func() { time.Sleep(50 * time.Microsecond) } })
		j.post(j.customers[1].Node.Site, j.server.ID, 150, "frame")
		must(t, j.wait(j.customers[1].Close()))
		j.untilEveryLoop(j.server, "it has departed", func(r recorder) bool { return slices.Contains(r.story, "departed") })
		for _, r := range j.recorders(j.server) {
			if !slices.Equal(r.story, []string{"frame", "departed"}) || r.frames[[2]int{1, 0}] != 150 {
				t.Errorf("loop %d had %v, with frames %v", r.Loop.Index, r.story, r.frames)
			}
		}
		must(t, j.wait(j.customers[0].Close()))
		for _, site := range j.server.sites {
			j.until("the group has dissolved", func() (dissolved bool) {
				site.Loop.Do(func() { dissolved = site.IsDissolved(j.customers[0].Group) })
				return dissolved
			})
		}
	})
}

func TestEachLoopHearsOfADepartureBeforeTheReplacementsFrames(t *testing.T) {
	onJobs(t, func(t *testing.T, j *job, _ int) {
		j.post(j.customers[1].Node.Site, j.server.ID, 1, "old")
		j.untilEveryLoop(j.server, "the old frames arrive", func(r recorder) bool { return len(r.story) > 0 })
		j.customers[1].Node.Done.Cancel()
		j.startWorker(1)
		must(t, j.wait(&j.customers[1].Opened))
		j.post(j.customers[1].Node.Site, j.server.ID, 1, "new")
		j.untilEveryLoop(j.server, "the new frames arrive", func(r recorder) bool { return slices.Contains(r.story, "new") })
		for _, r := range j.recorders(j.server) {
			if !slices.Equal(r.story, []string{"old", "departed", "new"}) || !r.IsReplacement(1) {
				t.Errorf("loop %d had %v", r.Loop.Index, r.story)
			}
		}
	})
}

func TestAPeerThatStopsReadingIsNamed(t *testing.T) {
	j := startJob(t, 2, config.Auto)
	worker, stalled, thaw := j.customers[0], j.server.sites[1], make(chan struct{})
	defer close(thaw)
	stalled.Loop.Do(func() { stalled.server.(*recorder).pause = func() { <-thaw } })
	var meeting *Meeting
	worker.Node.Loop.Do(func() {
		worker.Node.Loop.MaxPostedBytes = 1 << 20
		meeting = worker.Meet("a call", Arrival{Name: "call"})
	})
	j.until("the call fails", func() bool {
		j.post(worker.Node.Site, j.server.ID, 8, strings.Repeat("x", wire.MaxMetaBytes))
		return meeting.Wait(time.Millisecond)
	})
	if err := meeting.Result(); status.CodeOf(err) != status.Resource || !strings.Contains(err.Error(), "server 0") {
		t.Error(err)
	}
}

func TestASiteRemembersOnlyTheLatestDissolvedGroups(t *testing.T) {
	site := new(Node).newSite(1)
	for group := range uint64(3 * rememberedGroups) {
		site.groupDissolved(group)
	}
	if len(site.dissolved) != rememberedGroups || !site.IsDissolved(2*rememberedGroups) || site.IsDissolved(3*rememberedGroups) {
		t.Errorf("it remembers %d groups, or the wrong ones", len(site.dissolved))
	}
}

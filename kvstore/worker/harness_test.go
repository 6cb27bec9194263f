package worker_test

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// patience is how long a test waits for what must happen.
const patience = 20 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// reporter is the part of testing.T that rapid.T also has.
type reporter interface {
	Helper()
	Errorf(format string, arguments ...any)
	Fatalf(format string, arguments ...any)
	Cleanup(func())
}

// layout is a job's shape. Transport "auto" is shared memory here, and "tcpx3" has 3 connections to a peer.
// A store has as many copies as follow "*", or else its default. Each node has one loop, or as many as follow "@".
// The job may grow to as many workers as follow "/".
type layout struct {
	workers, servers int
	transport        string
}

func (l layout) String() string { return fmt.Sprintf("%dw%ds-%s", l.workers, l.servers, l.transport) }

var (
	everyLayout = []layout{{1, 0, "auto"}, {2, 0, "auto@2"}, {2, 1, "tcp@8"}, {3, 0, "tcpx3"}, {3, 2, "auto@2"}, {5, 3, "auto"}}
	trios       = []layout{{3, 0, "auto"}, {3, 2, "tcp@2"}}
	pairs       = []layout{{2, 0, "tcp@8"}, {2, 2, "auto"}}
)

// job is a real job inside the test's process. Each worker has a node.Process of its own, so it can leave alone.
type job struct {
	layout
	t          reporter
	folder     string
	rendezvous string
	storage    string        // of the nodes that start next
	timeout    time.Duration // of the stores that open next
	processes  []*node.Process
	dedicated  []*node.Node
	roles      []node.Waitable
}

// onLayouts runs a subtest with a fresh job for each layout.
func onLayouts(t *testing.T, layouts []layout, test func(*testing.T, *job)) {
	for _, shape := range layouts {
		t.Run(shape.String(), func(t *testing.T) { test(t, startJob(t, shape)) })
	}
}

// startJob starts the dedicated roles. Workers join when they first open a store.
// hosts, if given, names the host of each worker and then of each server.
func startJob(t reporter, shape layout, hosts ...string) *job {
	newProcess := func(node int) *node.Process {
		process := worker.NewProcess()
		if hosts != nil {
			process.HostID = hosts[node]
		}
		return process
	}
	folder, err := os.MkdirTemp("", "gradwire")
	check(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(folder) })
	j := &job{layout: shape, t: t, timeout: 3 * patience, folder: folder, rendezvous: "file://" + filepath.Join(folder, "job")}
	t.Cleanup(j.stop)
	for rank := range shape.workers {
		j.processes = append(j.processes, newProcess(rank))
	}
	if shape.servers > 0 {
		scheduler, err := node.RunScheduler(j.settings(config.Scheduler, 0))
		check(t, err)
		j.roles = append(j.roles, scheduler)
	}
	for rank := range shape.servers {
		node, err := newProcess(shape.workers+rank).RunServer(j.settings(config.Server, rank), nil)
		check(t, err)
		j.dedicated, j.roles = append(j.dedicated, node), append(j.roles, node.Done)
	}
	return j
}

func (j *job) getenv(name string) string {
	links, maxWorkers, _ := strings.Cut(j.transport, "/")
	links, loops, _ := strings.Cut(links, "@")
	links, replicas, _ := strings.Cut(links, "*")
	transport, connections, _ := strings.Cut(links, "x")
	return map[string]string{
		"GRADWIRE_TRANSPORT": transport, "GRADWIRE_CONNECTIONS": connections, "GRADWIRE_THREADS": cmp.Or(loops, "1"), "GRADWIRE_LOG": "error",
		"GRADWIRE_REPLICAS": replicas, "GRADWIRE_MAX_WORKERS": maxWorkers, "GRADWIRE_STORAGE": j.storage,
	}[name]
}

func (j *job) arguments(role config.Role, rank int) config.Arguments {
	return config.Arguments{Role: role, Rank: rank, NumWorkers: j.workers, NumServers: j.servers,
		Rendezvous: j.rendezvous, Token: "the tests' own token", TimeoutSeconds: j.timeout.Seconds()}
}

func (j *job) settings(role config.Role, rank int) config.Config {
	settings, err := config.Resolve(j.arguments(role, rank), j.getenv)
	check(j.t, err)
	return settings
}

// stop requires every node to end by itself once the workers have shut down.
func (j *job) stop() {
	var ending []node.Waitable
	for _, process := range j.processes {
		ending = append(ending, process.Shutdown())
	}
	for _, task := range append(ending, j.roles...) {
		if !task.Wait(patience) {
			j.t.Errorf("a node outlived its job")
			task.Cancel()
		}
	}
}

// open makes one store on each of its members, and returns them in the members' order.
func (j *job) open(adjust ...func(*worker.Options)) []*worker.Store {
	j.t.Helper()
	options := worker.Options{Type: worker.DistSync, Getenv: j.getenv, CustomerID: config.Unset, Staleness: config.Unset}
	for _, change := range adjust {
		change(&options)
	}
	stores := make([]*worker.Store, cmp.Or(len(options.Ranks), j.workers))
	for position := range stores {
		rank := position
		if options.Ranks != nil {
			rank = options.Ranks[position]
		}
		options.Arguments = j.arguments(config.Worker, rank)
		var err error
		stores[position], err = worker.Open(j.processes[rank], options)
		check(j.t, err)
	}
	for _, store := range stores {
		check(j.t, began(&store.Opened, nil).wait())
	}
	return stores
}

// each runs body on every store at once, as the ranks of a job would.
func each(t reporter, stores []*worker.Store, body func(rank int, store *worker.Store) error) {
	t.Helper()
	failures := make([]error, len(stores))
	var running sync.WaitGroup
	for rank, store := range stores {
		running.Go(func() { failures[rank] = body(rank, store) })
	}
	running.Wait()
	var report []string
	for rank, failure := range failures {
		if failure != nil {
			report = append(report, fmt.Sprintf("rank %d: %v", rank, failure))
		}
	}
	if report != nil {
		t.Fatalf("%s", strings.Join(report, "\n"))
	}
}

// pending is a call that has begun, or was refused.
type pending struct {
	*node.Request
	refusal error
}

func began(request *node.Request, refusal error) pending { return pending{request, refusal} }

func (p pending) wait() error {
	if p.refusal != nil {
		return p.refusal
	}
	if !p.Wait(patience) {
		return fmt.Errorf("a call hung for %v", patience)
	}
	return p.Result()
}

// waits reports whether the call is still pending after long enough to have completed, on an idle machine.
func (p pending) waits() bool { return p.refusal == nil && !p.Wait(30*time.Millisecond) }

func waitAll(calls ...pending) (failure error) {
	for _, call := range calls {
		failure = cmp.Or(failure, call.wait())
	}
	return failure
}

func finished(task *node.Task, refusal error) error {
	if refusal != nil {
		return refusal
	}
	if !task.Wait(patience) {
		return fmt.Errorf("a task hung for %v", patience)
	}
	return task.Result()
}

func closeStore(store *worker.Store) error { return began(store.Close(), nil).wait() }

func check(t reporter, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// failsWith is nil if err has the code, and mentions each of the words.
func failsWith(err error, code status.Code, words ...string) error {
	if err == nil || status.CodeOf(err) != code {
		return fmt.Errorf("want status %d, got %d: %s", code, status.CodeOf(err), fmt.Sprint(err))
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			return fmt.Errorf("the message leaves out %q: %w", word, err)
		}
	}
	return nil
}

func eventually(t reporter, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

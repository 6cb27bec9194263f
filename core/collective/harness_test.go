package collective_test

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
)

// patience is how long a test waits for what must happen.
const patience = 20 * time.Second

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// layout is a job's shape. Transport "auto" is shared memory here, and "tcpx3" has 3 connections to a peer.
type layout struct {
	workers, servers int
	transport        string
}

var (
	everyLayout = []layout{{1, 0, "auto"}, {2, 0, "auto"}, {2, 1, "tcp"}, {3, 0, "tcpx3"}, {3, 2, "auto"}, {5, 3, "auto"}}
	trios       = []layout{{3, 0, "auto"}, {3, 2, "tcp"}}
	pairs       = []layout{{2, 0, "tcp"}, {2, 2, "auto"}}
)

// job is a set of nodes inside the test's process, which serve nothing but collectives.
type job struct {
	layout
	t          *testing.T
	loops      int // of each node
	rendezvous string
	processes  []*node.Process // the workers'
	dedicated  []*node.Node
}

func onLayouts(t *testing.T, layouts []layout, test func(*testing.T, *job)) {
	for _, shape := range layouts {
		t.Run(fmt.Sprint(shape), func(t *testing.T) { test(t, startJob(t, shape)) })
	}
}

// startJob starts the dedicated roles. hosts, if given, names the host of each worker and then of each server.
func startJob(t *testing.T, shape layout, hosts ...string) *job {
	return startLoops(t, shape, 1, hosts)
}

func startLoops(t *testing.T, shape layout, loops int, hosts []string) *job {
	j := &job{layout: shape, t: t, loops: loops, rendezvous: "file://" + filepath.Join(t.TempDir(), "job")}
	var ending []node.Waitable
	t.Cleanup(func() {
		for _, process := range j.processes {
			ending = append(ending, process.Shutdown())
		}
		for _, task := range ending {
			if !task.Wait(patience) {
				t.Error("a node outlived its job")
				task.Cancel()
			}
		}
	})
	if shape.servers > 0 {
		scheduler, err := node.RunScheduler(j.settings(config.Scheduler, 0))
		check(t, err)
		ending = append(ending, scheduler)
	}
	for id := range shape.workers + shape.servers {
		process := &node.Process{Install: collective.Install}
		if hosts != nil {
			process.HostID = hosts[id]
		}
		if id < shape.workers {
			j.processes = append(j.processes, process)
			continue
		}
		server, err := process.RunServer(j.settings(config.Server, id-shape.workers), nil)
		check(t, err)
		j.dedicated = append(j.dedicated, server)
		ending = append(ending, server.Done)
	}
	return j
}

func (j *job) settings(role config.Role, rank int) config.Config {
	transport, connections, _ := strings.Cut(j.transport, "x")
	environment := map[string]string{"GRADWIRE_TRANSPORT": transport, "GRADWIRE_CONNECTIONS": connections, "GRADWIRE_LOG": "error",
		"GRADWIRE_THREADS": strconv.Itoa(j.loops)}
	arguments := config.Arguments{Role: role, Rank: rank, NumWorkers: j.workers, NumServers: j.servers,
		Rendezvous: j.rendezvous, Token: "the tests' own token", TimeoutSeconds: 3 * patience.Seconds()}
	settings, err := config.Resolve(arguments, func(name string) string { return environment[name] })
	check(j.t, err)
	return settings
}

// member is one worker's place in a group. Its methods take the lock.
type member struct {
	*node.Customer
	group *collective.Group
}

// open makes a new group of all the workers.
func (j *job) open() (members []*member) {
	for rank, process := range j.processes {
		settings := j.settings(config.Worker, rank)
		check(j.t, process.Open(settings, false, node.Options{Name: "group", Timeout: settings.Timeout}, func(customer *node.Customer) {
			members = append(members, &member{customer, collective.Attach(customer)})
		}))
	}
	for _, m := range members {
		check(j.t, began(&m.Opened, nil).wait())
	}
	return members
}

func (m *member) locked(work func() error) (err error) {
	m.Node.Loop.Do(func() {
		err = m.Usable()
		if err == nil {
			err = work()
		}
	})
	return err
}

func (m *member) start(call *collective.Call) (p pending) {
	p.refusal = m.locked(func() (err error) {
		p.Request, err = m.group.Start(call)
		return err
	})
	return p
}

func (m *member) startMessage(call *collective.Call) (message *collective.Message, refusal error) {
	refusal = m.locked(func() (err error) {
		message, err = m.group.StartMessage(call)
		return err
	})
	return message, refusal
}

func (m *member) barrier() (p pending) {
	p.refusal = m.locked(func() error {
		p.Request = m.group.Barrier()
		return nil
	})
	return p
}

func (m *member) close() error { return began(m.Close(), nil).wait() }

// each runs body on every member at once, as the ranks of a job would.
func each(t *testing.T, members []*member, body func(rank int, m *member) error) {
	t.Helper()
	failures := make([]error, len(members))
	var running sync.WaitGroup
	for rank, m := range members {
		running.Go(func() {
			if err := body(rank, m); err != nil {
				failures[rank] = fmt.Errorf("rank %d: %w", rank, err)
			}
		})
	}
	running.Wait()
	check(t, errors.Join(failures...))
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

func waitAll(calls ...pending) (failure error) {
	for _, call := range calls {
		failure = cmp.Or(failure, call.wait())
	}
	return failure
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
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

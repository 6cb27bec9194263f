package main

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/kvstore/worker"
)

const (
	patience = 2 * time.Minute
	// threads keeps the loops that have just gone to sleep in the kernel from holding up the others.
	threads = 32
)

// job is a job's shape. Its members are dealt in order to imagined hosts, and all their links are loopback TCP.
type job struct {
	members, perHost int
	rendezvous       string
	getenv           func(string) string
}

// part is the members that one process runs, each as a node of its own.
type part struct {
	job
	members   []*member
	idleBytes uint64
}

type member struct {
	rank    int
	process *node.Process
	store   *worker.Store
}

// A phase is something that every member does at once.
type phase struct {
	name string
	run  func(job, *member) error
}

var phases = []phase{
	{"join", job.join},
	{"barrier", func(_ job, m *member) error { return finish(m.store.Barrier()) }},
	{"first all-reduce of 4 KiB", func(j job, m *member) error { return j.allReduce(m, 1<<10) }},
	{"all-reduce of 4 KiB", func(j job, m *member) error { return j.allReduce(m, 1<<10) }},
	{"all-reduce of 256 KiB", func(j job, m *member) error { return j.allReduce(m, 1<<16) }},
	{"close", func(_ job, m *member) error { return finish(m.store.Close(), nil) }},
	{"leave", func(_ job, m *member) error { return finish(m.process.Shutdown(), nil) }},
}

func newPart(whole job, first, end int) *part {
	host.AllowThreads(threads)
	p := &part{job: whole, idleBytes: liveBytes()}
	for rank := first; rank < end; rank++ {
		p.members = append(p.members, &member{rank: rank})
	}
	return p
}

func (p *part) run(step phase) error {
	failures := make([]error, len(p.members))
	var running sync.WaitGroup
	for i, m := range p.members {
		running.Go(func() { failures[i] = step.run(p.job, m) })
	}
	running.Wait()
	for i, failure := range failures {
		if failure != nil {
			return fmt.Errorf("%s, on rank %d: %w", step.name, p.members[i].rank, failure)
		}
	}
	return nil
}

func finish(work node.Waitable, refusal error) error {
	if refusal != nil {
		return refusal
	}
	// A Wait would wake every 50 ms to look for signals, which a thousand threads on a few cores cannot afford.
	done := make(chan struct{})
	work.Watch(func() { close(done) })
	select {
	case <-done:
		return work.Result()
	case <-time.After(patience):
		return errors.New("it hung")
	}
}

func (j job) join(m *member) (err error) {
	m.process = worker.NewProcess()
	m.process.HostID = fmt.Sprint("host ", m.rank/j.perHost)
	m.store, err = worker.Open(m.process, worker.Options{
		Type: worker.DistSync, Getenv: j.getenv, CustomerID: config.Unset, Staleness: config.Unset,
		Arguments: config.Arguments{
			Role: config.Worker, Rank: m.rank, NumWorkers: j.members, Rendezvous: j.rendezvous, TimeoutSeconds: patience.Seconds(),
		},
	})
	if err != nil {
		return err
	}
	return finish(&m.store.Opened, nil)
}

// allReduce sums whole numbers that float32 holds exactly in any order, for up to 2,048 members.
func (j job) allReduce(m *member, elements int) error {
	numbers := make([]float32, elements)
	for i := range numbers {
		numbers[i] = float32(m.rank + 1 + i%4093)
	}
	value := []tensor.Tensor{{Spec: tensor.Spec{DType: tensor.Float32, Shape: []int64{int64(elements)}}, Data: tensor.BytesOf(numbers)}}
	if err := finish(m.store.Collective(&collective.Call{Kind: collective.AllReduce, Op: reduce.Sum, Inputs: value, Outputs: value})); err != nil {
		return err
	}
	for i, sum := range numbers {
		if want := j.members*(j.members+1)/2 + j.members*(i%4093); sum != float32(want) {
			return fmt.Errorf("element %d is %v, and not %d", i, sum, want)
		}
	}
	return nil
}

// gauges describe a node. Memory is the mean of a part's nodes, and each of the others is the greatest.
type gauges struct {
	// Memory is Go's live heap and stacks.
	Memory          int `json:"memory"`
	Links           int `json:"links"`
	ControlMessages int `json:"control_messages"`
	ControlBytes    int `json:"control_bytes"`
}

func (g gauges) max(other gauges) gauges {
	return gauges{max(g.Memory, other.Memory), max(g.Links, other.Links),
		max(g.ControlMessages, other.ControlMessages), max(g.ControlBytes, other.ControlBytes)}
}

func (p *part) measure() gauges {
	most := gauges{Memory: (int(liveBytes()) - int(p.idleBytes)) / len(p.members)}
	for _, m := range p.members {
		traffic := m.store.Node.ControlTraffic()
		most = most.max(gauges{Links: len(m.store.Stats().Links), ControlMessages: traffic.Messages, ControlBytes: traffic.Bytes})
	}
	return most
}

func liveBytes() uint64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // the second empties the pools
	runtime.ReadMemStats(&stats)
	return stats.HeapAlloc + stats.StackInuse
}

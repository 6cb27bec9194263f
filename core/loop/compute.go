package loop

import (
	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/base/status"
)

// Job is arithmetic that must not hold up the links.
type Job interface {
	// Bytes is about how much data Run covers.
	Bytes() int
	// Run is called without the lock. The pool stays mapped until it returns.
	Run()
	// Finish is called with the lock, after Run.
	Finish()
}

// computing is the compute pool. Its goroutines exist only while there are jobs.
type computing struct {
	// MaxWorkers bounds the pool. It counts as 1 if it is less.
	MaxWorkers int
	workers    int
	jobs       fifo.Queue[Job]
	resting    fifo.Queue[*computeWorker]
}

// computeWorker is one goroutine of the pool. It is kept between bursts of jobs, so that starting one allocates nothing.
type computeWorker struct {
	owner *Loop
	batch []Job
	run   func()
}

// Compute queues a job. If the loop closes first, neither of its steps is called.
func (l *Loop) Compute(job Job) {
	if l.simulated() {
		l.hooks.Compute(job)
		return
	}
	l.jobs.Push(job)
	if l.workers >= max(1, l.MaxWorkers) || l.closed {
		return
	}
	l.workers++
	if l.resting.Len() == 0 {
		c := &computeWorker{owner: l}
		c.run = c.work
		l.resting.Push(c)
	}
	go l.resting.Pop().run()
}

func (c *computeWorker) work() {
	l := c.owner
	defer func() {
		if value := recover(); value != nil {
			l.Do(func() {
				l.workers--
				l.hooks.Failed(status.Recovered(value))
			})
		}
	}()
	// A worker that has run out of jobs may be started again at once by another thread, so busy is set under the lock.
	for busy := true; busy; {
		l.Do(func() {
			c.finishAndTake()
			busy = len(c.batch) > 0
		})
		for i := 0; busy && i < len(c.batch); i++ {
			c.batch[i].Run()
		}
	}
}

func (c *computeWorker) finishAndTake() {
	l := c.owner
	for _, job := range c.batch {
		job.Finish()
	}
	clear(c.batch)
	// Small jobs share one turn at the lock.
	c.batch = c.batch[:0]
	for bytes := 0; bytes < promptBytes && l.jobs.Len() > 0 && !l.closed; {
		c.batch = append(c.batch, l.jobs.Pop())
		bytes += c.batch[len(c.batch)-1].Bytes()
	}
	if len(c.batch) == 0 {
		l.workers--
		l.resting.Push(c)
	}
}

package engine

import (
	"github.com/gradwire/gradwire/core/fifo"
	"github.com/gradwire/gradwire/core/status"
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
	resting    fifo.Queue[*computer]
}

// computer is one goroutine of the pool. It is kept between bursts of jobs, so that starting one allocates nothing.
type computer struct {
	engine *Engine
	batch  []Job
	run    func()
}

// Compute queues a job. If the engine closes first, neither of its steps is called.
func (e *Engine) Compute(job Job) {
	if e.jobs.Push(job); e.workers >= max(1, e.MaxWorkers) || e.closed {
		return
	}
	if e.workers++; e.resting.Len() == 0 {
		c := &computer{engine: e}
		c.run = c.work
		e.resting.Push(c)
	}
	go e.resting.Pop().run()
}

func (c *computer) work() {
	e := c.engine
	defer func() {
		if value := recover(); value != nil {
			e.Do(func() {
				e.workers--
				e.hooks.Failed(status.Recovered(value))
			})
		}
	}()
	// Once it rests, it may be started again, so only its own turn at the lock can say whether to go on.
	for busy := true; busy; {
		e.Do(func() {
			c.finishAndTake()
			busy = len(c.batch) > 0
		})
		for i := 0; busy && i < len(c.batch); i++ {
			c.batch[i].Run()
		}
	}
}

func (c *computer) finishAndTake() {
	e := c.engine
	for _, job := range c.batch {
		job.Finish()
	}
	clear(c.batch)
	// Small jobs share one turn at the lock.
	c.batch = c.batch[:0]
	for bytes := 0; bytes < promptBytes && e.jobs.Len() > 0 && !e.closed; {
		c.batch = append(c.batch, e.jobs.Pop())
		bytes += c.batch[len(c.batch)-1].Bytes()
	}
	if len(c.batch) == 0 {
		e.workers--
		e.resting.Push(c)
	}
}

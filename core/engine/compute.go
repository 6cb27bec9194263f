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
}

// Compute queues a job. If the engine closes first, neither of its steps is called.
func (e *Engine) Compute(job Job) {
	if e.jobs.Push(job); e.workers < max(1, e.MaxWorkers) && !e.closed {
		e.workers++
		status.Go(func(err error) {
			e.Do(func() {
				e.workers--
				e.hooks.Failed(err)
			})
		}, e.compute)
	}
}

func (e *Engine) compute() {
	var batch []Job
	exchange := func() {
		for _, job := range batch {
			job.Finish()
		}
		// Small jobs share one turn at the lock.
		batch = batch[:0]
		for bytes := 0; bytes < promptBytes && e.jobs.Len() > 0 && !e.closed; {
			batch = append(batch, e.jobs.Pop())
			bytes += batch[len(batch)-1].Bytes()
		}
		if len(batch) == 0 {
			e.workers--
		}
	}
	for e.Do(exchange); len(batch) > 0; e.Do(exchange) {
		for _, job := range batch {
			job.Run()
		}
	}
}

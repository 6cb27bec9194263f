// Package trace records what a node does, as a timeline in Chrome's JSON trace format.
//
// All nodes of a job add to one file, in turns, and leave it whole each time. So there is nothing to merge at the
// end, and it does not matter who ends last, or how.
//
// With tracing off the Recorder is nil, and so is every Span that it begins.
package trace

import (
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
)

const (
	// maxPending bounds the spans that wait to be written. Further ones are dropped, since work must not wait for a disk.
	maxPending = 1 << 15
	// writeDelay is how long spans gather, and so about how much of its timeline a killed node loses.
	writeDelay = 100 * time.Millisecond
	// batchBytes is about the most that is written in one turn at the file.
	batchBytes = 1 << 20
	// flushTimeout keeps a file system that hangs from holding up an exit.
	flushTimeout = 10 * time.Second
)

// Identity is a node's place in the timeline.
type Identity struct {
	// Job is the same for all nodes of a job, and for no others.
	Job []byte
	// Process is above 0, and differs between all nodes that the job has ever had.
	Process int
	Name    string
}

// Recorder is one node's timeline. It is safe for concurrent use, and only Open, Flush and Close wait for I/O.
type Recorder struct {
	folder string
	log    *slog.Logger

	mutex   sync.Mutex
	pending []*Span
	dropped int
	// identity is nil until Start.
	identity *Identity
	stopped  bool
	// timer is set from when a write is due until it has taken the pending spans, so an idle node has none.
	timer *time.Timer

	// writing guards the rest.
	writing sync.Mutex
	file    *sharedFile
	encoder *encoder
	warned  bool // of dropped spans
}

// Open makes the folder and checks that it can be written. For no folder it returns nil, which records nothing.
func Open(folder string, log *slog.Logger) (*Recorder, error) {
	if folder == "" {
		return nil, nil
	}
	absolute, err := filepath.Abs(folder)
	if err == nil {
		err = probe(absolute)
	}
	if err != nil {
		return nil, status.Errorf(status.Config, "GRADWIRE_TRACE=%q is not a folder that this process can write to (%v); "+
			"name another, or unset it", folder, err)
	}
	return &Recorder{folder: absolute, log: log}, nil
}

func probe(folder string) error {
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return err
	}
	file, err := os.CreateTemp(folder, ".gradwire-probe-")
	if err != nil {
		return err
	}
	_ = file.Close()
	return os.Remove(file.Name())
}

// Start says which job the node has joined. Spans are kept until then, and a node that never joins writes nothing.
func (r *Recorder) Start(identity Identity) {
	if r == nil {
		return
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.identity = &identity
	r.writeAfter(0)
}

func (r *Recorder) add(span *Span) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	switch {
	case r.stopped:
		return
	case len(r.pending) == maxPending:
		r.dropped++
		return
	}
	r.pending = append(r.pending, span)
	// After a failure the process may not have long to live.
	if len(r.pending) == maxPending/8 || span.failure != "" {
		r.writeAfter(0)
	} else {
		r.writeAfter(writeDelay)
	}
}

// writeAfter needs the mutex.
func (r *Recorder) writeAfter(delay time.Duration) {
	switch {
	case r.identity == nil:
	case r.timer == nil:
		r.timer = time.AfterFunc(delay, func() { status.Go(r.fail, func() { r.write(false) }) })
	case delay == 0 && r.timer.Stop():
		r.timer.Reset(0)
	}
}

// Flush writes the spans that have ended.
func (r *Recorder) Flush() { r.await(false) }

// Close flushes the recorder, and ends it.
func (r *Recorder) Close() { r.await(true) }

func (r *Recorder) await(last bool) {
	if r == nil {
		return
	}
	written := make(chan struct{})
	status.Go(r.fail, func() {
		defer close(written)
		r.write(last)
	})
	select {
	case <-written:
	case <-time.After(flushTimeout):
		r.log.Warn("the end of the trace may be missing, since its folder does not answer", "folder", r.folder)
	}
}

func (r *Recorder) take(last bool) (identity *Identity, spans []*Span, dropped int) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.timer != nil {
		r.timer.Stop()
	}
	r.timer = nil
	if !r.stopped && r.identity != nil {
		identity, spans, dropped = r.identity, r.pending, r.dropped
		r.pending, r.dropped = nil, 0
	}
	r.stopped = r.stopped || last
	return identity, spans, dropped
}

func (r *Recorder) write(last bool) {
	r.writing.Lock()
	defer r.writing.Unlock()
	if identity, spans, dropped := r.take(last); identity != nil {
		if err := r.writeSpans(*identity, spans, dropped); err != nil {
			r.fail(err)
		}
	}
	if last && r.file != nil {
		r.file.close()
	}
}

func (r *Recorder) writeSpans(identity Identity, spans []*Span, dropped int) (err error) {
	if r.file == nil {
		if r.file, err = openShared(r.folder, identity); err != nil {
			return err
		}
		r.encoder = newEncoder(identity)
		r.log.Info("tracing", "file", r.file.Name())
	}
	for _, span := range spans {
		if !r.encoder.span(span) {
			dropped++
		}
		if len(r.encoder.lines) >= batchBytes {
			if err := r.writeBatch(); err != nil {
				return err
			}
		}
	}
	if dropped > 0 {
		r.encoder.dropped(dropped)
		if !r.warned {
			r.log.Warn("the trace has gaps: spans came faster than they could be written, or too many at once", "file", r.file.Name())
		}
		r.warned = true
	}
	return r.writeBatch()
}

// writeBatch moves to a file of the node's own if it cannot have a turn at the job's.
func (r *Recorder) writeBatch() error {
	lines := r.encoder.take()
	if len(lines) == 0 {
		return nil
	}
	if cause := r.file.lock(); cause != nil {
		if err := r.file.goAlone(); err != nil {
			return err
		}
		r.log.Warn("the job's trace cannot be locked, so this node continues in a file of its own", "file", r.file.Name(), "cause", cause)
		if err := r.file.append(r.encoder.names()); err != nil {
			return err
		}
	}
	defer r.file.unlock()
	return r.file.append(lines)
}

func (r *Recorder) fail(cause error) {
	r.log.Warn("the trace has stopped; the job goes on", "folder", r.folder, "cause", cause)
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.stopped = true
	r.pending = nil
}

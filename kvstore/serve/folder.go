// Package serve answers readers from a checkpoint's files, with no job, and follows the saves that are made to its folder.
//
// Values stay in the files, so a checkpoint may be larger than memory. A save is served only once it is verified and indexed,
// and is one epoch of a store with one partition. So a reader moves to a newer save as it follows a failover.
package serve

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
)

const (
	pollInterval = 100 * time.Millisecond
	// slowestRetry bounds the wait before a save that would not open is tried again. It may be a copy that is still arriving.
	slowestRetry = 30 * time.Second
	// A save that was replaced stays open for the fetches and pulls in progress, until it has gone unused for retiredFor.
	retiredFor  = 5 * time.Second
	mostRetired = 3
)

// folder has the saves that readers may use. It is safe for concurrent use.
type folder struct {
	directory, storage string
	log                *slog.Logger
	// wanted asks for versions, which cost a pass over the dense keys that a reader of rows does not need.
	wanted chan struct{}

	mutex   sync.Mutex
	current *save
	retired []retired
	// versionFailure is why current has no version.
	versionFailure error
	changed        chan struct{} // closed and renewed when current, or its version, is new
}

type retired struct {
	*save
	used time.Time
}

func openFolder(ctx context.Context, directory, storage string, log *slog.Logger) (*folder, error) {
	first, err := openSave(ctx, directory, storage, nil)
	if err != nil {
		return nil, err
	}
	return &folder{directory: directory, storage: storage, log: log, current: first, wanted: make(chan struct{}, 1), changed: make(chan struct{})}, nil
}

// follow runs until ctx ends. Only it changes current.
func (f *folder) follow(ctx context.Context) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	var refused refusal
	for {
		select {
		case <-ctx.Done():
			return
		case <-f.wanted:
			if f.current.version.Load() == nil && f.versionFailure == nil {
				f.install(f.current, f.addVersion(ctx, f.current))
			}
		case <-ticker.C:
			f.trim()
			if successor := f.current.files.Successor(); successor != "" && refused.due(successor) {
				if err := f.move(ctx); err != nil && ctx.Err() == nil && refused.note(successor) {
					f.log.Warn("the folder's newer save cannot be used, so the earlier one is still served", "cause", err)
				}
			}
		}
	}
}

// refusal remembers a manifest that would not open.
type refusal struct {
	successor   string
	first, last time.Time
}

func (r *refusal) due(successor string) bool {
	return successor != r.successor || time.Since(r.last) > min(r.last.Sub(r.first), slowestRetry)
}

// note reports whether it is a new one.
func (r *refusal) note(successor string) bool {
	r.last = time.Now()
	if successor == r.successor {
		return false
	}
	r.successor, r.first = successor, r.last
	return true
}

func (f *folder) move(ctx context.Context) error {
	next, err := openSave(ctx, f.directory, f.storage, f.current)
	if err != nil {
		return err
	}
	var versionFailure error
	if f.current.version.Load() != nil {
		versionFailure = f.addVersion(ctx, next)
	}
	f.install(next, versionFailure)
	f.log.Info("moved to a newer save", "version", next.number, "keys", len(next.keys))
	return nil
}

func (f *folder) addVersion(ctx context.Context, to *save) error {
	made, err := newVersion(ctx, to, f.current.version.Load())
	to.version.Store(made)
	return err
}

func (f *folder) install(next *save, versionFailure error) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if next != f.current {
		f.retired = append(f.retired, retired{f.current, time.Now()})
	}
	f.current, f.versionFailure = next, versionFailure
	close(f.changed)
	f.changed = make(chan struct{})
}

// trim frees the least recently used first, so that a long fetch outlasts any number of saves.
func (f *folder) trim() {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	slices.SortFunc(f.retired, func(a, b retired) int { return a.used.Compare(b.used) })
	for len(f.retired) > mostRetired || len(f.retired) > 0 && time.Since(f.retired[0].used) > retiredFor {
		f.retired[0].release()
		f.retired = slices.Delete(f.retired, 0, 1)
	}
}

// latest lends the current save until the session's reply has gone.
func (f *folder) latest(session *gateway.Session) (_ *save, changed <-chan struct{}, versionFailure error) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	session.AfterReply(f.current.hold().release)
	return f.current, f.changed, f.versionFailure
}

// find is latest for the current or retired save that matches. It gives nil if none does.
func (f *folder) find(session *gateway.Session, matches func(*save) bool) *save {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	found := f.current
	if !matches(found) {
		at := slices.IndexFunc(f.retired, func(old retired) bool { return matches(old.save) })
		if at < 0 {
			return nil
		}
		f.retired[at].used = time.Now()
		found = f.retired[at].save
	}
	session.AfterReply(found.hold().release)
	return found
}

// close follows the end of follow, and of every session.
func (f *folder) close() {
	f.current.release()
	for _, old := range f.retired {
		old.release()
	}
}

package trace

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/status"
)

func record(r *Recorder, name string) {
	r.Begin(Calls, "", name).End(nil)
	r.Flush()
}

func TestEachJobHasOneFileWithAllItsNodes(t *testing.T) {
	const nodes, spans = 4, 50
	folder := filepath.Join(t.TempDir(), "not", "yet")
	var running sync.WaitGroup
	for _, job := range []string{"a", "b"} {
		for node := range nodes {
			r, _ := start(t, folder, job, node+1)
			running.Go(func() {
				defer r.Close()
				for range spans {
					record(r, job)
				}
			})
		}
	}
	running.Wait()
	for i, path := range filesIn(t, folder, 2) {
		if names := namesOf(slicesOf(t, path)) + " "; names != strings.Repeat("ab"[i:i+1]+" ", nodes*spans) {
			t.Errorf("%s has %s", path, names)
		}
	}
}

func TestSpansAreWrittenWithoutBeingAskedFor(t *testing.T) {
	folder := t.TempDir()
	r, _ := start(t, folder, "job", 1)
	defer r.Close()
	r.Flush()
	r.Begin(Calls, "", "unasked").End(nil)
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if text, _ := os.ReadFile(filesIn(t, folder, 1)[0]); strings.Contains(string(text), "unasked") {
			return
		}
	}
	t.Error("nothing was written")
}

func TestTheNextWriterMendsAFileThatWasTornAnywhere(t *testing.T) {
	tick(t)
	folder := t.TempDir()
	killed, _ := start(t, folder, "job", 1)
	record(killed, "first")
	record(killed, strings.Repeat("}", 4090)) // which puts the last whole line around the edge of a block
	killed.Close()
	path := filesIn(t, folder, 1)[0]
	whole, _ := os.ReadFile(path)
	first := strings.Index(string(whole), `,{"name":"}`)
	for length := range whole {
		if length > first+20 && length < first+4080 {
			continue
		}
		if err := os.WriteFile(path, whole[:length], 0o600); err != nil {
			t.Fatal(err)
		}
		survivor, _ := start(t, folder, "job", 2)
		record(survivor, "last")
		survivor.Close()
		if names := namesOf(slicesOf(t, path)); !strings.HasSuffix(names, "last") || strings.HasPrefix(names, "first") != (length >= first) {
			t.Fatalf("cut at %d, it has %.50s", length, names)
		}
	}
}

func TestAFrozenHolderOfTheLockCostsNoSpans(t *testing.T) {
	replace(t, &lockAttempts, 3)
	tick(t)
	folder := t.TempDir()
	r, log := start(t, folder, "job", 1)
	record(r, "before")
	frozen, err := os.Open(filesIn(t, folder, 1)[0])
	if err != nil || unix.Flock(int(frozen.Fd()), unix.LOCK_EX) != nil {
		t.Fatal("no lock", err)
	}
	defer frozen.Close()
	record(r, "during")
	record(r, "after")
	r.Close()
	paths := filesIn(t, folder, 2)
	if own, shared := namesOf(slicesOf(t, paths[0])), namesOf(slicesOf(t, paths[1])); own != "during after" || shared != "before" {
		t.Errorf("its own file has %q, and the job's %q", own, shared)
	}
	log.expect(t, "a file of its own")
}

func TestAFullDiskStopsTheTraceWithOneWarning(t *testing.T) {
	folder := t.TempDir()
	r, log := start(t, folder, "job", 1)
	record(r, "fits")
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) != nil || unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 2000, Max: limit.Max}) != nil {
		t.Fatal("the size of files cannot be limited")
	}
	record(r, strings.Repeat("x", 2000))
	record(r, strings.Repeat("y", 2000))
	_ = unix.Setrlimit(unix.RLIMIT_FSIZE, &limit)
	record(r, "late")
	r.Close()
	if names := namesOf(slicesOf(t, filesIn(t, folder, 1)[0])); names != "fits" {
		t.Error(names)
	}
	log.expect(t, "the trace has stopped")
}

func TestSpansThatCannotBeWrittenAreBoundedAndCounted(t *testing.T) {
	folder := t.TempDir()
	r, log := open(t, folder)
	for range maxPending + 7 {
		r.Begin(Calls, "", "early").End(nil)
	}
	filesIn(t, folder, 0)
	r.Start(Identity{Job: []byte("job"), Process: 1})
	r.Close()
	if text, _ := os.ReadFile(filesIn(t, folder, 1)[0]); strings.Count(string(text), "early") != maxPending || !strings.Contains(string(text), `{"count":7}`) {
		t.Errorf("the file ends with %s", text[len(text)-300:])
	}
	log.expect(t, "gaps")
}

func TestAFolderThatCannotBeWrittenIsRefused(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, folder := range []string{file, filepath.Join(file, "below")} {
		if _, err := Open(folder, nil); status.CodeOf(err) != status.Config || !strings.Contains(err.Error(), "GRADWIRE_TRACE") {
			t.Errorf("%s: %v", folder, err)
		}
	}
}

package trace

import (
	"bytes"
	"cmp"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type event struct {
	Name, Ph string
	Pid, Tid int
	Ts, Dur  int64
	Args     map[string]any
}

// warnings is a log.
type warnings struct {
	sync.Mutex
	bytes.Buffer
}

func (w *warnings) Write(line []byte) (int, error) {
	w.Lock()
	defer w.Unlock()
	return w.Buffer.Write(line)
}

func (w *warnings) expect(t *testing.T, only string) {
	t.Helper()
	w.Lock()
	defer w.Unlock()
	if text := w.String(); strings.Count(text, "\n") != 1 || !strings.Contains(text, only) {
		t.Errorf("wanted one warning, of %q, but got %q", only, text)
	}
}

func open(t testing.TB, folder string) (*Recorder, *warnings) {
	log := new(warnings)
	r, err := Open(folder, slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn})))
	if err != nil {
		t.Fatal(err)
	}
	return r, log
}

func start(t testing.TB, folder, job string, process int) (*Recorder, *warnings) {
	r, log := open(t, folder)
	r.Start(Identity{Job: []byte(job), Process: process, Name: "a node"})
	return r, log
}

func filesIn(t *testing.T, folder string, count int) []string {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(folder, "*"))
	if len(paths) != count {
		t.Fatalf("wanted %d files, but there are %q", count, paths)
	}
	return paths
}

// slicesOf holds a file to the format's rules: it is JSON, every thread and process has a name, and slices nest.
func slicesOf(t *testing.T, path string) (found []event) {
	t.Helper()
	var events []event
	if text, err := os.ReadFile(path); err != nil || json.Unmarshal(text, &events) != nil {
		t.Fatalf("%s is not JSON (%v): %.1000s", path, err, text)
	}
	named := map[[2]int]bool{}
	for _, e := range events {
		switch {
		case e.Name == "process_name":
			named[[2]int{e.Pid}] = true
		case e.Name == "thread_name":
			named[[2]int{e.Pid, e.Tid}] = true
		case e.Ph == "X":
			found = append(found, e)
		}
	}
	slices.SortStableFunc(found, func(a, b event) int { return cmp.Or(cmp.Compare(a.Ts, b.Ts), cmp.Compare(b.Dur, a.Dur)) })
	ends := map[int][]int64{}
	for _, e := range found {
		outer := slices.DeleteFunc(ends[e.Tid], func(end int64) bool { return end <= e.Ts })
		if !named[[2]int{e.Pid}] || !named[[2]int{e.Pid, e.Tid}] || e.Dur < 0 || len(outer) > 0 && e.Ts+e.Dur > outer[len(outer)-1] {
			t.Fatalf("%+v is on no named track, or does not nest in %v", e, outer)
		}
		ends[e.Tid] = append(outer, e.Ts+e.Dur)
	}
	return found
}

func namesOf(events []event) string {
	var names []string
	for _, e := range events {
		names = append(names, e.Name)
	}
	return strings.Join(names, " ")
}

func replace[T any](t testing.TB, variable *T, value T) {
	before := *variable
	*variable = value
	t.Cleanup(func() { *variable = before })
}

// tick makes every reading of the clock 10 later than the last.
func tick(t *testing.T) {
	var clock int64
	replace(t, &now, func() int64 { clock += 10; return clock })
}

type described string

func (d described) Describe() string { return string(d) }

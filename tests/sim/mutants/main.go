// Command mutants plants one bug at a time in the product's sources, through a build overlay, and fails unless the
// simulator catches each. Run it from the repository's root. An argument keeps only the bugs whose names contain it.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

type mutant struct{ bug, file, right, wrong string }

var mutants = []mutant{
	{"shard: a mean leaves out those who skipped the round", "kvstore/shard/synchronous.go", "skippers+len(pushes)", "len(pushes)"},
	{"shard: a departed worker's half of a push is never freed", "kvstore/shard/member.go", "m.arriving.release()", ""},
	{"rounds: a later round overwrites what is being pulled", "kvstore/shard/rounds/tracker.go", "{t.reach(i), t.members[i].hold}", "{t.reach(i)}"},
	{"rounds: a replacement reserves a step that has begun", "kvstore/shard/rounds/membership.go", "= m.latest + 1", "= m.latest"},
	{"commit: a push counts once any part has it", "kvstore/shard/certifier.go", "slices.Min(t.pushes)", "slices.Max(t.pushes)"},
	{"commit: the first part to lose a worker speaks for all", "kvstore/shard/certifier.go", "t.ended == len(t.pushes)", "t.ended > 0"},
	{"key creation: a dead creator keeps its key", "kvstore/server/directory/directory.go", "key.layout = nil", "_ = key"},
	{"key creation: any member's first value is stored", "kvstore/server/directory/directory.go", "== senior || senior < 0", ">= senior"},
	{"tables: parts with room apply a round that another refused", "kvstore/shard/vote.go", "&& ballot.Refusal == nil", ""},
	{"tables: workers are not told of a refused round", "kvstore/shard/vote.go", "return true, outcome.Refusal", "return true, nil"},
	{"async: a dead worker's incomplete push is applied", "kvstore/shard/asynchronous.go", "if p.fate == dropped {", "if false {"},
	{"async: a pull may be one push too stale", "kvstore/shard/asynchronous.go", "- a.group.Staleness", "- a.group.Staleness - 1"},
	{"worker: a push overtakes the worker's own pull", "kvstore/worker/credit.go", "if !(*c.pulls.At(i)).void {", "if i < 0 {"},
	{"worker: the end of a step overtakes an all-reduce", "kvstore/worker/reduction.go", "r.sending = s.sending.join()", ""},
	{"node: a worker leaves before its frames have arrived", "core/node/customer.go", "c.contacted(slices.Concat(c.Members, c.Servers))", "c.contacted(nil)"},
	{"scheduler: a meeting waits for a replacement that joined later", "core/scheduler/meeting.go", " || g.from[member] > earliest.Step", ""},
	{"scheduler: a departure does not release a barrier", "core/scheduler/group.go", "s.passAll(id)", "_ = id"},
}

var verdict = regexp.MustCompile(`seed \d+ fails .*`)

func main() {
	failed := false
	for _, m := range mutants {
		if len(os.Args) > 1 && !strings.Contains(m.bug, os.Args[1]) {
			continue
		}
		if caught, err := m.try(); err != nil {
			fmt.Printf("FAIL    %s: %v\n", m.bug, err)
			failed = true
		} else {
			fmt.Printf("caught  %s\n        %s\n", m.bug, caught)
		}
	}
	if failed {
		os.Exit(1)
	}
}

// try returns the simulator's complaint.
func (m mutant) try() (string, error) {
	folder, err := os.MkdirTemp("", "mutant")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(folder)
	overlay, err := m.plant(folder)
	if err != nil {
		return "", err
	}
	test := exec.Command("go", "test", "-overlay", overlay, "-vet=off", "-ldflags=-s -w", "-timeout=2m", "-run=TestSeeds", "./tests/sim", "-seeds=2000")
	output, err := test.CombinedOutput()
	if err == nil {
		return "", errors.New("the simulator did not notice")
	}
	if caught := verdict.Find(output); caught != nil {
		return string(caught), nil
	}
	return "", fmt.Errorf("no seed failed, but the test did: %w\n%s", err, output)
}

// plant returns the path of the overlay.
func (m mutant) plant(folder string) (string, error) {
	source, err := os.ReadFile(m.file)
	if err != nil {
		return "", err
	}
	if count := strings.Count(string(source), m.right); count != 1 {
		return "", fmt.Errorf("%s has %q %d times, not once; update tests/sim/mutants", m.file, m.right, count)
	}
	mutated, overlay := filepath.Join(folder, "mutated.go"), filepath.Join(folder, "overlay.json")
	replacement, err := json.Marshal(map[string]any{"Replace": map[string]string{m.file: mutated}})
	return overlay, errors.Join(err,
		os.WriteFile(mutated, []byte(strings.Replace(string(source), m.right, m.wrong, 1)), 0o600),
		os.WriteFile(overlay, replacement, 0o600))
}

// Command mutants plants one bug at a time in the scheduler's and the rounds' sources, through a build overlay, and
// fails unless the simulator catches each. Run it from the repository's root.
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
	{"a leaver counts in a chunk that it never sent", "kvstore/round/round.go", "if chunk < chunks {", "if chunk <= chunks {"},
	{"rounds overwrite what is being read", "kvstore/round/round.go", "{l.reach(i), l.members[i].hold}", "{l.reach(i)}"},
	{"a chunk is sealed again", "kvstore/round/round.go", "for ; oldest.Failure == nil && oldest.sealed <", "for oldest.sealed = 0; oldest.Failure == nil && oldest.sealed <"},
	{"a dropped worker's push is taken", "kvstore/round/round.go", "return nil, errUncounted\n\t}\n\tif given", "_ = errUncounted\n\t}\n\tif given"},
	{"a server reserves a step that has begun", "kvstore/round/roll.go", "= r.latest+1, r.latest+1", "= r.latest, r.latest"},
	{"the scheduler reserves a step that has begun", "core/cluster/meeting.go", "g.from[node] = g.latestStep + 1", "g.from[node] = 0"},
	{"a meeting waits for a replacement that joined later", "core/cluster/meeting.go", " || g.from[member] > earliest.Step", ""},
	{"a departure does not release a barrier", "core/cluster/group.go", "s.passAll(id)", "_ = id"},
}

var verdict = regexp.MustCompile(`seed \d+ fails .*`)

func main() {
	failed := false
	for _, m := range mutants {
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
	test := exec.Command("go", "test", "-overlay", overlay, "-vet=off", "-ldflags=-s -w", "-run=TestSeeds", "./tests/sim", "-seeds=10000")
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

// Command mutants plants bugs in the product's sources, through a build overlay, and fails unless the simulator catches
// each. Run it from the repository's root. An argument keeps only the bugs whose names contain it.
//
// One build has all the bugs, and an environment variable turns one on, since building takes longer than catching.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
)

const (
	variable = "GRADWIRE_PLANTED_BUG"
	// mostSeeds is several times what the rarest bug needs, since any change to the product deals the seeds anew.
	mostSeeds = 20_000
)

// switches is added to each package that has a bug.
const switches = `package %s

import "os"

var plantedBug = os.Getenv("` + variable + `")

func either[T any](on bool, wrong, right T) T {
	if on {
		return wrong
	}
	return right
}
`

var verdict = regexp.MustCompile(`seed (\d+) fails .*`)

func main() {
	chosen := slices.DeleteFunc(mutants, func(m mutant) bool { return len(os.Args) > 1 && !strings.Contains(m.bug, os.Args[1]) })
	if err := run(chosen); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func run(chosen []mutant) error {
	folder, err := os.MkdirTemp("", "mutants")
	if err != nil {
		return err
	}
	defer os.RemoveAll(folder)
	simulators := map[string]string{}
	for _, m := range chosen {
		if home := m.simulator(); simulators[home] == "" {
			if simulators[home], err = build(home, chosen, folder); err != nil {
				return err
			}
		}
	}
	failures := make([]error, len(chosen))
	turns := make(chan struct{}, runtime.GOMAXPROCS(0))
	var all sync.WaitGroup
	for number, m := range chosen {
		turns <- struct{}{}
		all.Go(func() {
			defer func() { <-turns }()
			if caught, err := m.try(simulators[m.simulator()], number); err != nil {
				failures[number] = fmt.Errorf("FAIL    %s: %w", m.bug, err)
			} else {
				fmt.Printf("caught  %s\n        %.200s\n", m.bug, caught)
			}
		})
	}
	all.Wait()
	return errors.Join(failures...)
}

// simulator is the package whose seeds must catch the bug.
func (m mutant) simulator() string {
	if m.jobs == "" {
		return filepath.Dir(m.file)
	}
	return "tests/sim"
}

// try returns the simulator's complaint.
func (m mutant) try(simulator string, number int) (string, error) {
	simulate := func(bug string, arguments ...string) ([]byte, error) {
		test := exec.Command(simulator, slices.Concat([]string{"-test.run=TestSeeds", "-test.timeout=3m"}, strings.Fields(m.jobs), arguments)...)
		test.Env = append(os.Environ(), variable+"="+bug)
		return test.CombinedOutput()
	}
	output, err := simulate(strconv.Itoa(number), "-seeds="+strconv.Itoa(mostSeeds))
	if err == nil {
		return "", errors.New("the simulator did not notice")
	}
	caught := verdict.FindSubmatch(output)
	if caught == nil {
		return "", fmt.Errorf("no seed failed, but the test did: %w\n%s", err, output)
	}
	if output, err = simulate("", "-seeds=1", "-first="+string(caught[1])); err != nil {
		return "", fmt.Errorf("its seed fails without the bug too: %w\n%s", err, output)
	}
	return string(caught[0]), nil
}

// build returns the path of the simulator's test program.
func build(home string, chosen []mutant, folder string) (string, error) {
	sources, err := plant(chosen)
	if err != nil {
		return "", err
	}
	replacements := map[string]string{}
	for file, source := range sources {
		replacements[file] = filepath.Join(folder, strconv.Itoa(len(replacements))+".go")
		if err := os.WriteFile(replacements[file], []byte(source), 0o600); err != nil {
			return "", err
		}
	}
	overlay, simulator := filepath.Join(folder, "overlay.json"), filepath.Join(folder, filepath.Base(home)+".test")
	encoded, err := json.Marshal(map[string]any{"Replace": replacements})
	if err = errors.Join(err, os.WriteFile(overlay, encoded, 0o600)); err != nil {
		return "", err
	}
	output, err := exec.Command("go", "test", "-c", "-o", simulator, "-overlay", overlay, "-vet=off", "-ldflags=-s -w", "./"+home).CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("the planted bugs do not build: %w\n%s", err, output)
	}
	return simulator, nil
}

// plant returns the new text of each file.
func plant(chosen []mutant) (sources map[string]string, failure error) {
	sources = map[string]string{}
	for number, m := range chosen {
		if sources[m.file] == "" {
			source, err := os.ReadFile(m.file)
			if err != nil {
				return nil, err
			}
			sources[m.file] = string(source)
		}
		if count := strings.Count(sources[m.file], m.right); count != 1 {
			failure = errors.Join(failure, fmt.Errorf("%s has %q %d times, not once; update tests/sim/mutants", m.file, m.right, count))
		}
		planted := strings.NewReplacer("BUG", fmt.Sprintf(`(plantedBug == "%d")`, number), "RIGHT", m.right).Replace(m.planted)
		sources[m.file] = strings.Replace(sources[m.file], m.right, planted, 1)
		home := filepath.Dir(m.file)
		sources[filepath.Join(home, "planted.go")] = fmt.Sprintf(switches, filepath.Base(home))
	}
	return sources, failure
}

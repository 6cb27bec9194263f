package sim

import (
	"flag"
	"maps"
	"os"
	"slices"
	"strings"
	"testing"
)

var (
	seeds  = flag.Uint64("seeds", 1000, "how many seeds to run")
	replay = flag.Int64("seed", -1, "run this seed alone, and print its transcript")
)

// expected must each happen in one job in 200, on average, or the checks would prove little.
var expected = []string{
	"worker crashes", "server crashes", "scheduler crashes", "worker leaves early",
	"freeze ends in time", "freeze ends too late", "freeze never ends",
	"partition ends in time", "partition ends too late", "partition never ends",
	"replacement is told to try again", "replacement pulls before joining", "replacement joins and trains", "replacement is lost while joining",
	"node learns that it was dropped", "scheduler hears from a fenced node", "server gets a fenced worker's push",
	"push is skipped", "chunk is sealed by survivors", "chunk is sealed without the rest of a push", "chunk of a whole round is sealed",
	"pulled chunk is checked", "meeting passes with survivors", "elastic job outlives a worker",
	"pull fails and names a departed node", "meeting fails and names a departed node", "store fails and names a departed node",
}

func TestSeeds(t *testing.T) {
	tally := Tally{}
	if *replay >= 0 {
		if err := Run(uint64(*replay), tally, os.Stdout); err != nil {
			t.Fatal(err)
		}
		return
	}
	for seed := range *seeds {
		if err := Run(seed, tally, nil); err != nil {
			t.Fatalf("seed %d fails %v\nreplay it with: go test ./tests/sim -run TestSeeds -v -seed %d", seed, err, seed)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(tally)) {
		t.Logf("%8d  %s", tally[name], name)
	}
	for _, name := range expected {
		if uint64(tally[name]) < *seeds/200 {
			t.Errorf("%q happened only %d times in %d jobs", name, tally[name], *seeds)
		}
	}
}

func TestASeedReplaysIdentically(t *testing.T) {
	seen := map[string]bool{}
	for seed := range uint64(20) {
		var first, second strings.Builder
		silent, told := Tally{}, Tally{}
		for _, err := range []error{Run(seed, silent, nil), Run(seed, told, &first), Run(seed, Tally{}, &second)} {
			if err != nil {
				t.Fatalf("seed %d fails %v", seed, err)
			}
		}
		if first.String() != second.String() || !maps.Equal(silent, told) {
			t.Errorf("seed %d ran differently the second time", seed)
		}
		if seen[first.String()] {
			t.Errorf("seed %d repeats an earlier seed's run", seed)
		}
		seen[first.String()] = true
	}
}

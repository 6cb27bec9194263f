package sim

import (
	"flag"
	"maps"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

var (
	seeds  = flag.Uint64("seeds", defaultSeeds(), "how many seeds to run")
	replay = flag.Int64("seed", -1, "run this seed alone, and print its transcript")
)

// defaultSeeds is fewer under the race detector, which is slow, and has only one goroutine to watch.
func defaultSeeds() uint64 {
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 150
	}
	return 1000
}

// expected must each happen in one job in 200, on average, or the checks would prove little.
var expected = []string{
	"worker crashes", "server crashes", "scheduler crashes", "worker closes early",
	"freeze ends in time", "freeze ends too late", "freeze never ends", "cut ends in time", "cut ends too late", "cut never ends",
	"replacement is told to try again", "replacement joins", "dropped worker learns of it", "elastic job outlives a worker",
	"call fails for a departed worker", "call fails for a lost server or scheduler",
	"push is skipped", "barrier passes", "pull is checked", "mean is of the survivors", "node ends with its memory free",
	"lost worker's last push is applied whole", "lost worker's last push is dropped whole",
	"full table refuses a push", "refused round is applied nowhere",
}

func TestSeeds(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1000)) // almost nothing outlives a seed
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

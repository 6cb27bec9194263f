package sim

import (
	"errors"
	"flag"
	"maps"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

var (
	seeds     = flag.Uint64("seeds", defaultSeeds(), "how many seeds to run")
	first     = flag.Uint64("first", 0, "the first of them")
	replay    = flag.Int64("seed", -1, "run this seed alone, and print its transcript")
	only      = flag.String("only", "", "skip jobs that lack one of these traits, as in replicated,!async")
	faultList = flag.String("faults", "all", "the kinds of fault: all, none, or some of "+strings.Join(FaultKinds, ","))
	keepGoing = flag.Bool("keep-going", false, "run every seed, and list the failures by kind")
)

// defaultSeeds is fewer under the race detector, which is slow, and has only one goroutine to watch.
func defaultSeeds() uint64 {
	if build, ok := debug.ReadBuildInfo(); ok && slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return 60
	}
	return 2000
}

// expected must each happen in one job in 400, on average, or the checks would prove little.
var expected = []string{
	"worker crashes", "server crashes", "scheduler crashes", "worker closes early",
	"freeze ends in time", "freeze ends too late", "freeze never ends", "cut ends in time", "cut ends too late", "cut never ends",
	"replacement is told to try again", "replacement joins", "dropped worker learns of it", "elastic job outlives a worker",
	"call fails for a departed worker", "call fails for a lost server or scheduler",
	"push is skipped", "barrier passes", "pull is checked", "mean is of the survivors", "node ends with its memory free",
	"lost worker's last push is applied whole", "lost worker's last push is dropped whole",
	"full table refuses a push", "refused round is applied nowhere", "rows are set or deleted",

	"job outlives a server", "job outlives several servers", "job outlives a worker that serves", "job outlives a worker and a server",
	"job outlives the scheduler's leader", "scheduler has a new leader", "whole host is lost", "server wakes after its verdict",
	"server joins", "server hands over", "job grows by a worker", "node hears of maps late", "call fails for the loss of every copy",
	"save or load outlives an epoch", "lost worker's open round is dropped by a recovery", "worker keeps pushes for replay",
	"publish outlives an epoch", "newest version is whole at rest",
	"final weights equal the undisturbed run's", "copies are whole again at rest",
	"fault strikes before a verdict", "fault strikes during a fill", "fault strikes during a drain", "fault strikes at rest",
	"fault follows Resume", "fault follows Replay", "fault follows Replayed", "fault follows Ballot", "fault follows Outcome",
	"fault follows Doubt", "fault follows Poll", "fault follows Standing", "fault follows Deposit",
	"fault follows log begin", "fault follows log append", "fault follows log commit", "fault follows log head", "fault follows log piece",
	"fault follows log replay", "fault follows log filled", "fault follows control filled", "fault follows control remapped",
}

func chosenOptions(t *testing.T) Options {
	t.Helper()
	split := func(list string) []string { return strings.FieldsFunc(list, func(r rune) bool { return r == ',' }) }
	options := Options{Only: split(*only), Tally: Tally{}}
	if *faultList != "all" {
		options.Faults = split(*faultList)
	}
	for _, kind := range options.Faults {
		if kind != "none" && !slices.Contains(FaultKinds, kind) {
			t.Fatalf("-faults has %q, which is none of %v", kind, FaultKinds)
		}
	}
	return options
}

func TestSeeds(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(1000)) // almost nothing outlives a seed
	options := chosenOptions(t)
	if *replay >= 0 {
		options.Only, options.Transcript = nil, os.Stdout
		if err := Run(uint64(*replay), options); err != nil {
			t.Fatal(err)
		}
		return
	}
	ran, failures := 0, map[string][]uint64{}
	for seed := *first; seed < *first+*seeds; seed++ {
		err := Run(seed, options)
		if errors.Is(err, ErrSkipped) {
			continue
		}
		ran++
		if err == nil {
			continue
		}
		kind := kindOfFailure(err)
		if failures[kind] == nil {
			t.Errorf("seed %d fails %v\nreplay it with: go test ./tests/sim -run TestSeeds -v -faults %s -seed %d", seed, err, *faultList, seed)
		}
		if !*keepGoing {
			return
		}
		failures[kind] = append(failures[kind], seed)
	}
	for _, kind := range slices.Sorted(maps.Keys(failures)) {
		t.Logf("%5d of %d fail: %s %v", len(failures[kind]), ran, kind, failures[kind][:min(8, len(failures[kind]))])
	}
	if ran == 0 {
		t.Fatalf("no job has the traits %v", options.Only)
	}
	if !t.Failed() {
		checkTally(t, options, ran)
	}
}

// These found what the default seeds are too few to meet.
func TestRareSeeds(t *testing.T) {
	for seed, what := range map[uint64]string{
		43400:  "a member closes, the others crash with a server, and a replacement joins",
		119266: "the last member that knows the step leaves, an epoch begins, and replacements join",
		130647: "a worker loses its links in the middle of an asynchronous push",
		137932: "a refusal reaches a last pull in one run, and a push in its twin",
	} {
		if err := Run(seed, Options{Tally: Tally{}}); err != nil {
			t.Errorf("seed %d, in which %s, fails %v", seed, what, err)
		}
	}
}

var particulars = regexp.MustCompile(`(?s)\n.*|[0-9][0-9a-f.]*(ms|µs|s)?|(dense|row-sparse|table|owned|all-reduce) key`)

// kindOfFailure is the start of its message, without what differs from seed to seed.
func kindOfFailure(err error) string {
	kind := particulars.ReplaceAllString(err.Error(), "#")
	return kind[:min(len(kind), 160)]
}

func checkTally(t *testing.T, options Options, ran int) {
	t.Helper()
	for _, name := range slices.Sorted(maps.Keys(options.Tally)) {
		t.Logf("%8d  %s", options.Tally[name], name)
	}
	if len(options.Only) > 0 || options.Faults != nil || ran < 2000 {
		return
	}
	for _, name := range expected {
		if options.Tally[name] < ran/400 {
			t.Errorf("%q happened only %d times in %d jobs", name, options.Tally[name], ran)
		}
	}
}

func TestASeedReplaysIdentically(t *testing.T) {
	seen := map[string]bool{}
	for seed := *first; seed < *first+min(*seeds/10, 30); seed++ {
		var runs [3]Options
		var first, second strings.Builder
		for i := range runs {
			runs[i] = chosenOptions(t)
		}
		runs[1].Transcript, runs[2].Transcript = &first, &second
		for _, options := range runs {
			if err := Run(seed, options); err != nil && !errors.Is(err, ErrSkipped) {
				t.Fatalf("seed %d fails %v", seed, err)
			}
		}
		if first.String() != second.String() || !maps.Equal(runs[0].Tally, runs[1].Tally) {
			t.Errorf("seed %d ran differently the second time", seed)
		}
		if seen[first.String()] {
			t.Errorf("seed %d repeats an earlier seed's run", seed)
		}
		seen[first.String()] = true
	}
}

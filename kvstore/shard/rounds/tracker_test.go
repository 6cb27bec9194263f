package rounds

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

// Runs repeat, unless the command line names another seed.
func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.nofailfile", "true")
	m.Run()
}

// journal is a Sink whose state counts each chunk's contributions.
type journal []string

func (j *journal) Seal(open *Open[[3]int], chunk int) {
	*j = append(*j, fmt.Sprintf("seal %v.%d of %d", open.Round, chunk, open.State[chunk]))
}

func (j *journal) Close(open *Open[[3]int]) {
	*j = append(*j, fmt.Sprintf("close %v failed=%t", open.Round, open.Failure != nil))
}

type move struct {
	round            protocol.Round
	chunk            int
	forfeit, endStep bool
}

// drawScripts also says what any interleaving of them must decide.
func drawScripts(t *rapid.T, members, chunks int) (scripts [][]move, want journal) {
	scripts = make([][]move, members)
	for step := range rapid.Uint32Range(1, 3).Draw(t, "steps") {
		pushes := rapid.SliceOfN(rapid.Uint64Range(0, 3), members, members).Draw(t, "pushes")
		for turn := range slices.Max(pushes) {
			round, contributors, failed := protocol.Round{Step: step, Turn: turn}, 0, false
			for member := range members {
				switch {
				case turn >= pushes[member]:
				case rapid.IntRange(0, 9).Draw(t, "luck") == 9:
					scripts[member], failed = append(scripts[member], move{round: round, forfeit: true}), true
				default:
					contributors++
					for chunk := range chunks {
						scripts[member] = append(scripts[member], move{round: round, chunk: chunk})
					}
				}
			}
			for chunk := 0; chunk < chunks && !failed; chunk++ {
				want = append(want, fmt.Sprintf("seal %v.%d of %d", round, chunk, contributors))
			}
			want = append(want, fmt.Sprintf("close %v failed=%t", round, failed))
		}
		for member := range members {
			scripts[member] = append(scripts[member], move{endStep: true})
		}
	}
	return scripts, want
}

func contribute(tracker *Tracker[[3]int], member int, round protocol.Round, chunk int) error {
	open, err := tracker.Contribute(member, round, chunk)
	if open != nil {
		open.State[chunk]++
	}
	return err
}

func TestEveryInterleavingDecidesAlike(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		members, chunks := rapid.IntRange(1, 4).Draw(t, "members"), rapid.IntRange(1, 3).Draw(t, "chunks")
		scripts, want := drawScripts(t, members, chunks)
		var turns []int
		for member, script := range scripts {
			turns = append(turns, slices.Repeat([]int{member}, len(script))...)
		}
		steps, membership := make([]uint32, members), NewMembership(members)
		tracker, got := NewTracker[[3]int](chunks, membership), journal{}
		for _, member := range rapid.Permutation(turns).Draw(t, "order") {
			var err error
			switch next := scripts[member][0]; {
			case next.endStep:
				steps[member]++
				membership.End(member, steps[member])
			case next.forfeit:
				err = forfeit(&tracker, member, next.round)
			default:
				err = contribute(&tracker, member, next.round, next.chunk)
			}
			if scripts[member] = scripts[member][1:]; err != nil {
				t.Fatal(err)
			}
			tracker.Advance(&got)
		}
		if !slices.Equal(got, want) || len(tracker.Pending()) > 0 {
			t.Fatalf("got %q\nwant %q", got, want)
		}
	})
}

func TestAReaderHoldsBackTheChunksThatItHasYetToRead(t *testing.T) {
	tracker, got := NewTracker[[3]int](2, NewMembership(1)), journal{}
	tracker.Hold(0, protocol.Round{}, 1)
	if err := errors.Join(contribute(&tracker, 0, protocol.Round{}, 0), contribute(&tracker, 0, protocol.Round{}, 1)); err != nil {
		t.Fatal(err)
	}
	after := protocol.Round{}.Next()
	if tracker.Advance(&got); len(got) != 1 || !tracker.Sealed(after, 0) || tracker.Sealed(after, 1) {
		t.Fatalf("while held: %q", got)
	}
	tracker.Unhold(0)
	if tracker.Advance(&got); len(got) != 3 || !tracker.Sealed(after, 1) {
		t.Fatalf("once released: %q", got)
	}
}

func TestChunksOutOfTurnAreRefused(t *testing.T) {
	tracker := NewTracker[[3]int](3, NewMembership(2))
	if err := contribute(&tracker, 0, protocol.Round{}, 0); err != nil {
		t.Fatal(err)
	}
	for name, err := range map[string]error{
		"repeated":          contribute(&tracker, 0, protocol.Round{}, 0),
		"skipped":           contribute(&tracker, 0, protocol.Round{}, 2),
		"of the next round": contribute(&tracker, 0, protocol.Round{Turn: 1}, 0),
		"forfeited midway":  forfeit(&tracker, 0, protocol.Round{}),
	} {
		if err == nil {
			t.Errorf("a chunk that was %s was taken", name)
		}
	}
}

func forfeit(tracker *Tracker[[3]int], member int, round protocol.Round) error {
	open, err := tracker.ContributeWhole(member, round)
	if open != nil {
		open.Failure = errors.New("wrong shape")
	}
	return err
}

func TestTheEndOfAStepSkipsNoPushThatHasBegun(t *testing.T) {
	membership := NewMembership(1)
	tracker, got := NewTracker[[3]int](2, membership), journal{}
	if err := contribute(&tracker, 0, protocol.Round{}, 0); err != nil {
		t.Fatal(err)
	}
	membership.End(0, 1)
	tracker.Advance(&got)
	if len(got) != 1 {
		t.Fatalf("with a chunk to come: %q", got)
	}
}

package round

import (
	"errors"
	"flag"
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"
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
	round            Round
	chunk            int
	forfeit, endStep bool
}

// drawScripts also says what any interleaving of them must decide.
func drawScripts(t *rapid.T, members, chunks int) (scripts [][]move, want journal) {
	scripts = make([][]move, members)
	for step := range rapid.Uint32Range(1, 3).Draw(t, "steps") {
		pushes := rapid.SliceOfN(rapid.Uint64Range(0, 3), members, members).Draw(t, "pushes")
		for turn := range slices.Max(pushes) {
			round, contributors, failed := Round{step, turn}, 0, false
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

func contribute(ledger *Ledger[[3]int], member int, round Round, chunk int) error {
	open, err := ledger.Contribute(member, round, chunk)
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
		steps, roll := make([]uint32, members), NewRoll(members)
		ledger, got := New[[3]int](chunks, roll), journal{}
		for _, member := range rapid.Permutation(turns).Draw(t, "order") {
			var err error
			switch next := scripts[member][0]; {
			case next.endStep:
				steps[member]++
				roll.End(member, steps[member])
			case next.forfeit:
				err = ledger.Forfeit(member, next.round, errors.New("wrong shape"))
			default:
				err = contribute(&ledger, member, next.round, next.chunk)
			}
			if scripts[member] = scripts[member][1:]; err != nil {
				t.Fatal(err)
			}
			ledger.Advance(&got)
		}
		if !slices.Equal(got, want) || len(ledger.Pending()) > 0 {
			t.Fatalf("got %q\nwant %q", got, want)
		}
	})
}

func TestAReaderHoldsBackTheChunksThatItHasYetToRead(t *testing.T) {
	ledger, got := New[[3]int](2, NewRoll(1)), journal{}
	ledger.Hold(0, Round{}, 1)
	if err := errors.Join(contribute(&ledger, 0, Round{}, 0), contribute(&ledger, 0, Round{}, 1)); err != nil {
		t.Fatal(err)
	}
	after := Round{}.Next()
	if ledger.Advance(&got); len(got) != 1 || !ledger.Sealed(after, 0) || ledger.Sealed(after, 1) {
		t.Fatalf("while held: %q", got)
	}
	ledger.Unhold(0)
	if ledger.Advance(&got); len(got) != 3 || !ledger.Sealed(after, 1) {
		t.Fatalf("once released: %q", got)
	}
}

func TestChunksOutOfTurnAreRefused(t *testing.T) {
	ledger := New[[3]int](3, NewRoll(2))
	if err := contribute(&ledger, 0, Round{}, 0); err != nil {
		t.Fatal(err)
	}
	for name, err := range map[string]error{
		"repeated":          contribute(&ledger, 0, Round{}, 0),
		"skipped":           contribute(&ledger, 0, Round{}, 2),
		"of the next round": contribute(&ledger, 0, Round{Turn: 1}, 0),
		"forfeited midway":  ledger.Forfeit(0, Round{}, errors.New("wrong shape")),
	} {
		if err == nil {
			t.Errorf("a chunk that was %s was taken", name)
		}
	}
}

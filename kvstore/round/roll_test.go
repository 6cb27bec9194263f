package round

import "testing"

// A replacement's step may come from another server, which had heard more from members that have since died.
func TestNobodyJoinsBeforeAStepThatAReplacementHasRead(t *testing.T) {
	roll := NewRoll(2)
	ledger := New[struct{}](1, roll)
	roll.Drop(0)
	roll.Drop(1)
	roll.Reserve(0)
	roll.Admit(0, 3)
	if ledger.Advance(nil); !ledger.Sealed(Round{Step: 3}, 0) {
		t.Fatal("the only member cannot read the step that it joined at")
	}
	if step := roll.Reserve(1); step != 3 {
		t.Errorf("a second replacement was given step %d, but the first has read the values of step 3", step)
	}
}

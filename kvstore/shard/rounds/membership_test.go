package rounds

import (
	"testing"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

// A replacement's step may come from another server, which had heard more from members that have since died.
func TestNobodyJoinsBeforeAStepThatAReplacementHasRead(t *testing.T) {
	membership := NewMembership(2)
	tracker := NewTracker[struct{}](1, membership)
	membership.Drop(0)
	membership.Drop(1)
	membership.Reserve(0)
	membership.Admit(0, 3)
	if tracker.Advance(nil); !tracker.Sealed(protocol.Round{Step: 3}, 0) {
		t.Fatal("the only member cannot read the step that it joined at")
	}
	if step := membership.Reserve(1); step != 3 {
		t.Errorf("a second replacement was given step %d, but the first has read the values of step 3", step)
	}
}

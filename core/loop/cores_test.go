package loop

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMovingOffACoreKeepsTheThreadsAffinity(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var before, after unix.CPUSet
	if err := unix.SchedGetaffinity(0, &before); err != nil {
		t.Fatal(err)
	}
	moves := 0
	for range 20 {
		var taken unix.CPUSet
		core := currentCore()
		taken.Set(core)
		if moveOff(&taken); currentCore() != core {
			moves++
		}
	}
	moveOff(&before)
	if err := unix.SchedGetaffinity(0, &after); err != nil || after != before || before.Count() > 1 && moves < 10 {
		t.Errorf("after %d moves of 20, the affinity is %v and was %v: %v", moves, after[0], before[0], err)
	}
}

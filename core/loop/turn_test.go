package loop

import (
	"runtime"
	"sync"
	"testing"
)

func TestADriverGetsTheLockBackBeforeAnyCallerThatTakesTurns(t *testing.T) {
	l := start(t, nil)
	for range 20 {
		var running sync.WaitGroup
		var order []string
		l.DoInTurn(func() {
			for range 8 {
				running.Go(func() { l.DoInTurn(func() { order = append(order, "caller") }) })
			}
			running.Go(func() {
				l.relock()
				defer l.mutex.Unlock()
				order = append(order, "driver")
			})
			for l.returning.Load() == 0 {
				runtime.Gosched()
			}
		})
		running.Wait()
		if order[0] != "driver" {
			t.Fatalf("the lock went to %v", order)
		}
	}
}

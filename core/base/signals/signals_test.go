package signals

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestAWaitDeliversSignalsAndKeepsItsTimeLimit(t *testing.T) {
	defer func(usual func()) { Deliver = usual }(Deliver)
	const doneAfter = 1010 * time.Millisecond
	for timeout, want := range map[time.Duration]time.Duration{0: 0, 7e6: 7e6, 120e6: 120e6, time.Hour: doneAfter, -1: doneAfter} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			last := start
			Deliver = func() {
				if blocked := time.Since(last); blocked > longestDelay {
					t.Errorf("signals were held for %v", blocked)
				}
				last = time.Now()
			}
			done := make(chan struct{})
			defer time.AfterFunc(doneAfter, func() { close(done) }).Stop()
			if finished := Await(done, timeout); finished != (want == doneAfter) || time.Since(start) != want {
				t.Errorf("a wait of %v returned %v after %v", timeout, finished, time.Since(start))
			}
			Deliver() // as the return to the host does
		})
	}
}

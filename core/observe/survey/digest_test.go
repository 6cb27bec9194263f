package survey

import (
	"reflect"
	"testing"

	"github.com/gradwire/gradwire/core/scheduler"
)

func active(report scheduler.Report) Node {
	return Node{Status: scheduler.Status{State: "active"}, Report: &report}
}

func delayed(delays map[int]float64) Node { return active(scheduler.Report{Delays: delays}) }

func TestSlowest(t *testing.T) {
	lost := Node{Status: scheduler.Status{State: "lost"}}
	for name, test := range map[string]struct {
		nodes []Node
		want  *Slowest
	}{
		"one sample names nobody": {[]Node{delayed(map[int]float64{2: 0.25}), delayed(map[int]float64{2: 0.25}), delayed(nil)}, nil},
		"every node has a say":    {[]Node{delayed(map[int]float64{1: 3, 2: 2}), delayed(map[int]float64{2: 2}), delayed(nil)}, &Slowest{2, 2}},
		"the lost are not slow":   {[]Node{delayed(map[int]float64{1: 1, 2: 9, 77: 9}), delayed(nil), lost}, &Slowest{1, 1}},
	} {
		if got := slowest(test.nodes); !reflect.DeepEqual(got, test.want) {
			t.Errorf("%s: got %v, want %v", name, got, test.want)
		}
	}
}

func TestWaitingMergesServersAndShowsOnlyCauses(t *testing.T) {
	type waits = []scheduler.Wait
	onSilent := scheduler.Wait{What: "pull of key 3", Seconds: 0.1, Awaiting: []int{2}}
	got := waiting([]Node{
		active(scheduler.Report{Rounds: waits{{What: "key 1", Seconds: 4, Awaiting: []int{2}, Late: true}}, Requests: waits{onSilent}}),
		active(scheduler.Report{
			Rounds:   waits{{What: "key 1", Seconds: 5, Awaiting: []int{0, 2}, Late: true}},
			Requests: waits{{What: "pull of key 1", Seconds: 5, Awaiting: []int{0}}},
		}),
		{Status: scheduler.Status{State: "active"}, Silent: true},
	})
	if want := (waits{{What: "key 1", Seconds: 5, Awaiting: []int{0, 2}, Late: true}, onSilent}); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

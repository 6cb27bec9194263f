package quorum

import (
	"fmt"
	"testing"

	"github.com/gradwire/gradwire/core/scheduler"
)

// Each letter is a host. The scheduler is on "a".
func TestWorkersAreAMajorityOnlyIfThatOutlivesAHost(t *testing.T) {
	for _, test := range []struct {
		workers, servers string
		dedicated        int
	}{{"bcde", "aa", 3}, {"bbcc", "aa", 3}, {"bc", "aaa", 4}, {"bcde", "ab", 3}, {"bcde", "aab", 3}} {
		size := scheduler.Size{Workers: len(test.workers), Servers: len(test.servers)}
		voter := NewFounder(scheduler.NewScheduler(size, -1), SegmentBytes)
		voter.self = 1
		voter.state.sessions[1] = &session{standby: true, host: "a"}
		for node, host := range test.workers + test.servers {
			application := scheduler.Application{Rank: node, Size: size, Contact: scheduler.Contact{HostID: fmt.Sprintf("%c", host)}}
			if node >= size.Workers {
				application.Server, application.Rank = true, node-size.Workers
			}
			voter.state.sessions[ID(2+node)] = &session{}
			voter.state.logic.Receive(ID(2+node), scheduler.Message{Kind: scheduler.Join, Application: &application})
		}
		voter.office = newOffice(1)
		chosen, dedicated := choose(voter.candidates()), 0
		for _, each := range chosen {
			if each.standing != worker {
				dedicated++
			}
		}
		if len(chosen) != 5 || dedicated != test.dedicated {
			t.Errorf("with workers on %s and servers on %s, %d of %d voters are no workers", test.workers, test.servers, dedicated, len(chosen))
		}
	}
}

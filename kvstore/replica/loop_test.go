package replica

import (
	"testing"

	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/inproc"
	"github.com/gradwire/gradwire/core/wire"
)

// served is a log on a loop that the test steps.
type served struct {
	counter
	loop *loop.Loop
}

func (*served) Objects(int) []uint64          { return nil }
func (*served) Filled(int, scheduler.Learner) {}

func serve(t *testing.T, node int) *served {
	s := &served{loop: loop.New(0, loop.Hooks{
		Connect: func(*loop.Peer) {}, Broken: func(*loop.Peer, error) {}, Failed: func(err error) { t.Error(err) }, Compute: func(loop.Job) {},
	})}
	s.loop.Node = node
	s.log = OnLoop(s.loop, 1, s)
	s.loop.Handle(wire.ServiceReplica, func(from *loop.Peer, frame *wire.Frame) error {
		return s.log.Receive(Place{Node: from.ID, Loop: from.Loop}, frame)
	})
	t.Cleanup(s.loop.Close)
	return s
}

// unpolled hides a link's descriptor, which a stepped loop has no poller for.
type unpolled struct{ transport.Link }

func (unpolled) Descriptor() int { return -1 }

func TestALogReachesTheProcessThatReplacesAPeer(t *testing.T) {
	primary := serve(t, 0)
	for version := uint32(1); version <= 2; version++ {
		learner := serve(t, 1)
		a, b, err := inproc.Pair()
		if err != nil {
			t.Fatal(err)
		}
		primary.loop.Peer(1).Attach(unpolled{a})
		learner.loop.Peer(0).Attach(unpolled{b})
		settle := func() {
			for range 20 {
				primary.loop.Step()
				learner.loop.Step()
			}
		}
		copies := scheduler.Partition{Learners: []scheduler.Learner{{Copy: Place{Node: 1}, Since: version}}}
		for _, each := range []*served{primary, learner} {
			each.log.Remap(&scheduler.Map{Version: version, Epoch: 1, Partitions: []scheduler.Partition{copies}})
		}
		settle()
		primary.log.Propose(0, Record{}, nil)
		if settle(); learner.applied != 1 {
			t.Fatalf("process %d applied %d records", version, learner.applied)
		}
		primary.loop.Ban(1, transport.ErrClosed)
		primary.loop.Renew(1)
	}
}

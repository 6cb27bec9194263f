package worker_test

import (
	"cmp"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/worker"
)

func TestAKeyMayBeAsLongAsTheLimitAndNoLonger(t *testing.T) {
	store := startJob(t, layout{1, 1, "tcp"}).open()[0]
	// Each of these bytes is escaped to four in the name that servers see.
	initNamed := func(length int) error {
		return began(store.Init([]worker.Key{{Named: true, Name: strings.Repeat("\x00", length)}}, list(zeros(floats(1))))).wait()
	}
	check(t, cmp.Or(failsWith(initNamed(worker.MaxKeyBytes+1), status.Argument, "1024 bytes"), initNamed(worker.MaxKeyBytes)))
}

func TestTooManyKeysAreRefusedAndNoneIsMade(t *testing.T) {
	usual := protocol.MaxKeys
	protocol.MaxKeys = 1000
	t.Cleanup(func() { protocol.MaxKeys = usual })
	stores := startJob(t, layout{1, 0, "auto"}).open()
	initEverywhere(t, stores, -1, floats(1))
	many := make([]worker.Key, protocol.MaxKeys)
	for i := range many {
		many[i].Number = int64(i)
	}
	err := began(stores[0].Init(many, make([]tensor.Tensor, len(many)))).wait()
	check(t, failsWith(err, status.Argument, "1000 keys", "table"))
	check(t, cmp.Or(failsWith(pulls(stores[0], 0, floats(1)), status.Argument, "unknown"), sumsOneRound(stores[0], -1, floats(1))))
}

func TestWhatIsHeldForAnEarlyMemberIsBounded(t *testing.T) {
	const fitting, tooMany = 100, 1000
	send := func(store *worker.Store) pending {
		call := &collective.Call{Kind: collective.Send, Root: 1, Inputs: list(zeros(fuzzedSpec))}
		message, err := store.Message(call)
		if err != nil {
			return began(nil, err)
		}
		return began(&message.Request, nil)
	}
	offer := func(store *worker.Store) pending { return allReduce(store, "", zeros(fuzzedSpec)) }
	for name, start := range map[string]func(*worker.Store) pending{"offers": offer, "letters": send} {
		t.Run(name, func(t *testing.T) {
			stores := startJob(t, layout{2, 0, "auto"}).open()
			late := stores[1].Node
			late.Loop.Do(func() { node.ServiceOf[*collective.Service](late).MaxBacklogBytes = 64 << 10 })
			for range tooMany / fitting { // matched calls give their room back
				var calls []pending
				for _, store := range stores {
					for range fitting {
						calls = append(calls, offer(store))
					}
				}
				check(t, waitAll(calls...))
			}
			first := start(stores[0])
			for range tooMany {
				start(stores[0])
			}
			var failure error
			eventually(t, "the late member gave up", func() bool {
				late.Loop.Do(func() { failure = stores[1].Usable() })
				return failure != nil
			})
			check(t, cmp.Or(failsWith(failure, status.Resource, "rank 0", "65536 bytes"), failsWith(first.wait(), status.PeerLost, "65536 bytes")))
		})
	}
}

package quorum

import (
	"testing"

	"go.etcd.io/raft/v3/raftpb"
	"google.golang.org/protobuf/proto"
)

// Seeds reach this only about once in a thousand.
func TestAFollowerAnswersALeaderThatHasBeenDeposed(t *testing.T) {
	const leader, self, term = 1, 2, 5
	follower := NewRecruit(self, SegmentBytes)
	answers := func(kind raftpb.MessageType, inTerm uint64) int {
		body, _ := proto.Marshal(&raftpb.Message{Type: &kind, From: new(uint64(leader)), To: new(uint64(self)), Term: &inTerm})
		if err := follower.Step(body); err != nil {
			t.Fatal(err)
		}
		return len(follower.Drain())
	}
	answers(raftpb.MsgHeartbeat, term)
	if answers(raftpb.MsgPreVote, term+2) != 1 {
		t.Error("it still holds out for its leader")
	}
}

package local

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
)

// deep is a number of float32 that wraps around a staging area, and ends in a short piece.
const deep = (depth+1)*maxPieceBytes/4 + 5

func TestEveryPatternByEveryWay(t *testing.T) {
	ways := map[byte]Way{'i': InPlace, 'd': Direct, 's': Staged, 'f': Staged}
	for _, letters := range []string{"ii", "dd", "ss", "fi", "isf", "sid"} {
		for pattern := range FoldAndReturn + 1 {
			t.Run(fmt.Sprint(letters, pattern), func(t *testing.T) {
				members, random := startGroup(t, letters), rand.New(rand.NewPCG(3, uint64(pattern)))
				for i, count := range []int{deep, 0, 17} {
					begin(t, members, uint64(i+1), pattern, count)
					run(members, random, -1)
					for rank, m := range members {
						if !m.ended || !m.isRight() {
							t.Fatalf("with %d numbers, rank %d ended: %v, and is right: %v", count, rank, m.ended, m.isRight())
						}
						want := ways[m.letter]
						if pattern == FoldAndReturn && want == Direct {
							want = Staged
						}
						if count == deep && m.way != want {
							t.Errorf("rank %d went by way %d", rank, m.way)
						}
					}
				}
			})
		}
	}
}

// The victim quits, and its caller reuses the memory, just after the reader has seen that it may read.
func TestAMemberThatQuitsInMidCallCausesNoWrongResult(t *testing.T) {
	for _, letters := range []string{"ii", "dd", "ss", "dsi"} {
		for _, pattern := range []Pattern{CopySame, FoldAndReturn} {
			stranded := 0
			for steps := range 8 {
				t.Run(fmt.Sprint(letters, pattern, steps), func(t *testing.T) {
					members, random := startGroup(t, letters), rand.New(rand.NewPCG(4, uint64(steps)))
					begin(t, members, 1, pattern, maxPieceBytes/4+9)
					run(members, random, steps)
					if reader, victim := members[0], members[1]; !reader.ended && !victim.ended {
						quitDuringRead(t, reader, victim)
					}
					run(members, random, -1)
					var awaited []int
					for _, m := range slices.Concat(members[:1], members[2:]) {
						if !m.ended {
							awaited = append(awaited, m.exchange.Awaited()...)
							stranded++
						} else if !m.isRight() {
							t.Errorf("rank %d returned a wrong result", m.rank)
						}
					}
					if awaited != nil && !slices.Contains(awaited, 1) {
						t.Errorf("the others wait for %v, and so the departure of rank 1 would not end their wait", awaited)
					}
				})
			}
			if stranded == 0 {
				t.Errorf("%s, pattern %d: no quit came in mid-call", letters, pattern)
			}
		}
	}
}

func quitDuringRead(t *testing.T, reader, victim *testMember) {
	// The reader's last read is the one that nothing else would catch.
	x := reader.exchange
	x.observe()
	consumes := x.mayConsume()
	victim.Quit()
	victim.ended = true
	for _, buffer := range victim.buffers {
		clear(buffer)
	}
	nextStaging := victim.memory.takeStaging()
	defer nextStaging.Free()
	before := x.consumed
	if consumes {
		x.consume()
	}
	if x.consumed != before {
		t.Error("the reader counted what it read after the quit")
	}
	for _, buffer := range append(victim.buffers, tensor.View[float32](nextStaging.Data)) {
		if slices.ContainsFunc(buffer, func(value float32) bool { return value != 0 }) {
			t.Error("the reader wrote memory that the victim had taken back")
		}
	}
}

func TestAMemberMayFinishAndReuseItsLaneBeforeAnotherLooks(t *testing.T) {
	members := startGroup(t, "iii")
	begin(t, members, 1, CopySame, 100)
	for _, rank := range []int{0, 1, 2} {
		members[rank].Step()
	}
	if !members[2].ended || members[0].ended {
		t.Fatal("the last to read should be the first to end")
	}
	next := members[2].NewExchange()
	next.Prepare(2, nil)
	if members[0].Step(); !members[0].ended || !members[0].isRight() {
		t.Error("rank 0 did not take the reused lane for a finished one")
	}
}

func TestStagingIsBoundedAndGivenBack(t *testing.T) {
	m := startGroup(t, "ss")[0]
	idle := m.region.Bytes()
	var prepared []*Exchange
	for number := range uint64(maxStagingAreas + 3) {
		x := m.NewExchange()
		x.Sends[1] = make([]byte, 8)
		if _, ok := x.Prepare(number+1, nil); ok {
			prepared = append(prepared, x)
		}
	}
	if held := m.region.Bytes() - idle; len(prepared) != maxStagingAreas || held != maxStagingAreas*stagingBytes {
		t.Fatalf("%d exchanges hold %d bytes", len(prepared), held)
	}
	for _, x := range prepared[1:] {
		x.Release()
	}
	m.memory.Trim()
	m.memory.Trim()
	if held := m.region.Bytes() - idle; held != stagingBytes {
		t.Errorf("one exchange holds %d bytes", held)
	}
}

func TestASlotIsReusedOnlyOnceAllHaveTakenIt(t *testing.T) {
	members := startGroup(t, "ddd")
	writer, meta := members[0], []byte("meta")
	payloads := [][]byte{nil, tensor.BytesOf(numbers[:5]), tensor.BytesOf(numbers[5:2000])}
	if writer.Publish(1, 0, meta, [][]byte{nil, make([]byte, slotBytes), nil}) {
		t.Fatal("a slot took more than it holds")
	}
	members[2].asleep = members[2].Arm()
	if !writer.Publish(1, 1, meta, payloads) || !writer.Publish(2, 1, meta, payloads) || members[2].asleep {
		t.Fatal("a free slot was refused, or a sleeper was not woken")
	}
	for rank := 1; rank < 3; rank++ {
		if writer.Publish(3, 0, nil, payloads) {
			t.Fatalf("a slot was reused before rank %d had taken it", rank)
		}
		var offer Offer
		found, err := members[rank].Peek(0, &offer)
		check(t, err)
		if !found || offer.Number != 1 || offer.Flags != 1 || !bytes.Equal(offer.Meta, meta) || !bytes.Equal(offer.Payload, payloads[rank]) {
			t.Fatalf("rank %d found offer %d, with %q and %d bytes", rank, offer.Number, offer.Meta, len(offer.Payload))
		}
		check(t, writer.Took(rank, 1, 1))
	}
	if !writer.Publish(3, 0, nil, payloads) || writer.Took(1, 3, 1) == nil {
		t.Error("a slot that all had taken was refused, or an offer out of turn was not")
	}
}

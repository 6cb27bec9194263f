package published

import (
	"bytes"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/versions"
)

const blockBytes = 4096

// subject is a part whose versions have one block. Every record is applied twice, as after a failover.
type subject struct {
	*Part
	t      *testing.T
	pool   *buffer.Pool
	sender protocol.Session
}

func newSubject(t *testing.T) *subject {
	s := &subject{Part: New(), t: t, pool: new(buffer.Pool)}
	t.Cleanup(func() {
		s.Free()
		s.pool.Trim()
		s.pool.Trim()
		if s.pool.MappedBytes() != 0 {
			t.Errorf("a freed part still holds memory")
		}
	})
	return s
}

func (s *subject) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *subject) apply(record Record) {
	s.check(s.Apply(record))
	s.check(s.Apply(record))
	record.Release()
}

func (s *subject) put(id uint64, data []byte) {
	put := protocol.PutBlock{Version: id, Fingerprint: versions.FingerprintOf(data), Digest: versions.DigestOf(data), Data: data}
	record, err := s.RecordOfBlock(s.sender, put, s.pool, nil)
	s.check(err)
	s.apply(record)
}

func (s *subject) number(id uint64) protocol.Numbered {
	s.apply(RecordOf(s.sender, &protocol.Publish{Head: versions.Head{ID: id}, Partitions: []int{0}}))
	return s.NumberOf(s.sender.Member, id)
}

func (s *subject) publish(id uint64, data []byte) {
	s.put(id, data)
	s.apply(RecordOf(s.sender, new(s.number(id))))
}

// reach follows a recipe. It gives nil if the version is gone.
func (s *subject) reach(id uint64, held []byte) (result []byte, recipe reads.Recipe) {
	blocks, found := s.Blocks(id, []reads.Held{{}})
	if !found {
		return nil, recipe
	}
	result, recipe = slices.Clone(held), blocks[0].Recipe(versions.FingerprintOf(held))
	for _, piece := range recipe.Pieces {
		if recipe.Deltas {
			s.check(versions.Patch(result, s.Piece(piece.Digest)))
		} else {
			result = s.Piece(piece.Digest)
		}
	}
	return result, recipe
}

func randomBlock(seed uint64) []byte {
	data := make([]byte, blockBytes)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(data)
	return data
}

// series has contents that each differ from the last in a run of so many bytes.
func series(count, run int) [][]byte {
	all := [][]byte{randomBlock(0)}
	for len(all) < count {
		next := slices.Clone(all[len(all)-1])
		for i := range run {
			next[len(all)+i]++
		}
		all = append(all, next)
	}
	return all
}

func TestAHistoryIsBoundedInDeltasAndInBytes(t *testing.T) {
	for run, kept := range map[int]int{1: reads.MostDeltas, blockBytes / 5: 2, blockBytes * 3 / 5: 0} {
		s, contents := newSubject(t), series(2*reads.MostDeltas, run)
		for i, content := range contents {
			s.publish(uint64(i+1), content)
		}
		last := len(contents) - 1
		for behind := range contents {
			got, recipe := s.reach(uint64(last+1), contents[last-behind])
			pieces := 1
			if behind <= kept {
				pieces = behind
			}
			if !bytes.Equal(got, contents[last]) || len(recipe.Pieces) != pieces || recipe.Deltas != (behind > 0 && behind <= kept) {
				t.Errorf("with runs of %d, a reader %d behind gets %+v", run, behind, recipe)
			}
		}
		if s.Bytes() > KeptVersions*blockBytes*3/2 {
			t.Errorf("with runs of %d, the part holds %d bytes", run, s.Bytes())
		}
	}
}

func TestAnIdlePinMakesRoomAndABusyOneStays(t *testing.T) {
	s, now := newSubject(t), time.Unix(0, 0)
	var pins []*Pin
	for id := uint64(1); id <= 10; id++ {
		s.publish(id, randomBlock(id))
		for range 100 {
			pins = append(pins, s.Pin(id, now))
		}
	}
	if s.Bytes() != (KeptVersions+MostPinned)*blockBytes {
		t.Errorf("under 1,000 pins the part holds %d bytes", s.Bytes())
	}
	now = now.Add(IdleAfter)
	s.Touch(1, now)
	s.Touch(3, now)
	pins = append(pins, s.Pin(10, now), s.Pin(9, now))
	s.publish(11, randomBlock(11))
	s.publish(12, randomBlock(12))
	for id := uint64(1); id <= 12; id++ {
		if got, _ := s.reach(id, nil); bytes.Equal(got, randomBlock(id)) != (id == 1 || id == 3 || id >= 10) {
			t.Errorf("version %d has %d bytes", id, len(got))
		}
	}
	for _, pin := range pins {
		pin.Release()
	}
	if s.Bytes() != KeptVersions*blockBytes {
		t.Errorf("with no pin the part holds %d bytes", s.Bytes())
	}
}

func TestAnOrphanKeepsItsNumberOrNeverGetsOne(t *testing.T) {
	s := newSubject(t)
	orphan := func(id uint64) int64 {
		s.apply(RecordOf(protocol.Session{}, &protocol.Orphaned{Version: id, Publisher: s.sender}))
		return s.NumberOf(s.sender.Member, id).Number
	}
	s.number(7)
	if got := orphan(7); got != 1 {
		t.Errorf("a version that was numbered has the fate %d", got)
	}
	s.sender.Incarnation++
	if orphan(8) != 0 || s.number(8).Number != 0 {
		t.Errorf("a version was numbered after its drafts were dropped")
	}
	s.sender.Incarnation++
	if got := s.number(9).Number; got != 2 {
		t.Errorf("a replacement's version got the number %d", got)
	}
}

// drain closes the snapshot, and gives all of its bytes. into may be nil.
func (s *subject) drain(head []byte, body *Snapshot, into *Restorer) (all []byte) {
	defer body.Close()
	all = slices.Clone(head)
	for meta, memory, _ := body.Next(); meta != nil; meta, memory, _ = body.Next() {
		var data []byte
		if memory != nil {
			data = memory.Data
		}
		if into != nil {
			s.check(into.Add(meta, data))
		}
		all = slices.Concat(all, meta, data)
		memory.Release()
	}
	return all
}

func TestARestoredPartGoesOnAsTheOriginalDoes(t *testing.T) {
	original, restored, contents := newSubject(t), newSubject(t), series(9, 3)
	for i, content := range contents[:5] {
		original.publish(uint64(i+1), content)
		original.Pin(1, time.Unix(0, 0))
	}
	original.put(6, contents[5])
	goOn := func(s *subject) {
		for i, content := range contents[5:] {
			s.publish(uint64(i+6), content)
		}
	}
	_, abandoned := original.Snapshot()
	abandoned.Close()
	head, body := original.Snapshot()
	goOn(original)
	restorer, err := restored.Restore(head, restored.pool)
	restored.check(err)
	if restorer.Finish() == nil {
		t.Errorf("a snapshot with no blocks is taken for whole")
	}
	original.drain(head, body, restorer)
	restored.check(restorer.Finish())
	goOn(restored)
	state := func(s *subject) []byte {
		head, body := s.Snapshot()
		return s.drain(head, body, nil)
	}
	got, recipe := restored.reach(9, contents[0])
	if !bytes.Equal(state(original), state(restored)) || !bytes.Equal(got, contents[8]) || len(recipe.Pieces) != 8 {
		t.Errorf("the restored part differs, and gives %+v", recipe)
	}
}

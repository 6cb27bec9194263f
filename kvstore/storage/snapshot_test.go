package storage

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// transfer reads a snapshot bit by bit. Like a link, it holds pieces for a while before the restorer sees them.
type transfer struct {
	from     *subject
	snapshot Snapshot
	taken    int // after so many changes
	inFlight []heldPiece
	ended    bool
	restored *subject
	restorer Restorer
}

type heldPiece struct {
	meta []byte
	data *buffer.Buffer
}

func (p heldPiece) bytes() []byte {
	if p.data == nil {
		return nil
	}
	return p.data.Data
}

func beginTransfer(t *testing.T, from *subject, taken int) *transfer {
	restored := newEmptySubject(t, from.layout)
	return &transfer{from: from, snapshot: from.part.Snapshot(), taken: taken, restored: restored, restorer: restored.part.Restore()}
}

func (x *transfer) advance(t *testing.T, pieces, held int) {
	for ; pieces > 0 && !x.ended; pieces-- {
		x.from.fetch(func(*Table, *table.Fetch) bool { return x.snapshot.(*checkedSnapshot).Ready() })
		x.restored.disk.advance()
		meta, data, err := x.snapshot.Next()
		must(t, err)
		x.ended = meta == nil
		if !x.ended {
			x.inFlight = append(x.inFlight, heldPiece{bytes.Clone(meta), data})
		}
	}
	for ; len(x.inFlight) > held; x.inFlight = x.inFlight[1:] {
		must(t, x.restorer.Add(x.inFlight[0].meta, x.inFlight[0].bytes()))
		x.inFlight[0].data.Release()
	}
}

func (x *transfer) finish(t *testing.T) {
	x.advance(t, 1<<30, 0)
	if x.snapshot.Copied() != 0 || x.snapshot.Progress() != 1 {
		t.Fatalf("a finished snapshot holds %d bytes, at a progress of %v", x.snapshot.Copied(), x.snapshot.Progress())
	}
	x.snapshot.Close()
	must(t, x.restorer.Finish())
}

func requireAlike(t *testing.T, what string, got, want *subject) {
	t.Helper()
	if a, b := got.observe(), want.observe(); !slices.Equal(a, b) {
		for i := range min(len(a), len(b)) {
			if a[i] != b[i] {
				t.Fatalf("%s has %s, and its twin %s", what, a[i], b[i])
			}
		}
		t.Fatalf("%s shows %d things, and its twin %d", what, len(a), len(b))
	}
}

// A twin is given the same changes, and is never copied. It is not read between them either, and gets sums of rows
// directly where the others get them from a record.
func checkSnapshots(t *testing.T, seed uint64, layout *protocol.Layout) {
	random := rand.New(rand.NewPCG(seed, 1))
	changes := drawChanges(random, 30)
	original := newSubject(t, layout)
	var transfers []*transfer
	for done, next := range changes {
		if done == 5 || done < 25 && random.IntN(15) == 0 {
			transfers = append(transfers, beginTransfer(t, original, done))
		}
		original.change(next, true)
		if random.IntN(8) == 0 {
			original.observe()
		}
		for _, x := range transfers {
			x.advance(t, random.IntN(1+int(seed%5)), random.IntN(4))
		}
	}
	twin := newSubject(t, layout)
	for _, next := range changes {
		twin.change(next, false)
	}
	requireAlike(t, "the original", original, twin)
	original.part.Free()

	for _, x := range transfers {
		x.finish(t)
		twin := newSubject(t, layout)
		for _, next := range changes[:x.taken] {
			twin.change(next, false)
		}
		twin.outcomes = nil
		if random.IntN(2) == 0 {
			requireAlike(t, "the restored part", x.restored, twin)
		}
		for _, next := range drawChanges(random, 1+random.IntN(8)) {
			x.restored.change(next, true)
			twin.change(next, false)
		}
		requireAlike(t, "the restored part, after more changes,", x.restored, twin)
	}
}

func TestARestoredDensePartIsItsTwin(t *testing.T) {
	for seed := range seeds(40) {
		dtype := []tensor.DType{tensor.Float32, tensor.BFloat16, tensor.Float16, tensor.Float64}[seed%4]
		t.Run(fmt.Sprint(seed), func(t *testing.T) { checkSnapshots(t, seed, denseLayout(dtype, 390, 50)) })
	}
}

func TestARestoredTableIsItsTwin(t *testing.T) {
	specs := []table.Spec{
		{},
		{MaxRows: 500},
		{MaxRows: 400, Evict: true},
		{MaxAge: 4},
		{AdmitAfter: 3},
		{MaxBytes: 120 << 10, Evict: true, AdmitAfter: 2, MaxAge: 9},
		{MaxMemory: 50 << 10},
		{MaxMemory: 40 << 10, MaxAge: 4, DType: table.Float16},
	}
	for seed := range seeds(40) {
		spec := specs[seed%uint64(len(specs))]
		spec.Dim, spec.Initializer, spec.Scale, spec.Seed = 33, table.Normal, 1, seed
		t.Run(fmt.Sprint(seed), func(t *testing.T) { checkSnapshots(t, seed, tableLayout(spec)) })
	}
}

func TestAPartThatIsStillBeingFilledIsCopiedAsItIs(t *testing.T) {
	layout := denseLayout(tensor.Float32, 390, 50)
	original, twin := newEmptySubject(t, layout), newSubject(t, layout)
	must(t, original.dense.Fill(nil))
	x := beginTransfer(t, original, 0)
	for _, each := range []*subject{original, x.restored} {
		for len(each.dense.chunks) < each.dense.part.Chunks {
			must(t, each.dense.Fill(nil))
		}
		requireAlike(t, "the part", each, twin)
		if each == original {
			x.finish(t)
		}
	}
}

// The rows are spread over every chunk and page, so copying by those would double the part.
func TestASnapshotCopiesOnlyTheRowsThatChange(t *testing.T) {
	const height, width, changed = 100_000, 16, 2000
	adam, err := optim.New("adam", nil)
	must(t, err)
	for _, layout := range []*protocol.Layout{denseLayout(tensor.Float32, height, width), tableLayout(table.Spec{Dim: width, MaxAge: 100})} {
		s, random := newSubject(t, layout), rand.New(rand.NewPCG(1, 1))
		first, end := s.idRange()
		var all, some []int64
		for id := first; id < height && (s.dense == nil || id < end); id++ {
			all = append(all, id)
		}
		for i := range changed {
			some = append(some, all[i*(len(all)/changed)])
		}
		s.pushRows(random, all, Rule{Optimizer: adam}, false)
		x := beginTransfer(t, s, 0)
		if x.snapshot.Copied() != 0 {
			t.Errorf("a new snapshot holds %d bytes", x.snapshot.Copied())
		}
		s.pushRows(random, some, Rule{Optimizer: adam}, false)
		const rowBytes = 3 * 4 * width
		if copied := x.snapshot.Copied(); copied < changed*rowBytes/2 || copied > 3*changed*rowBytes {
			t.Errorf("%d rows of %d bytes cost the snapshot %d", changed, rowBytes, copied)
		}
		for x.snapshot.Copied() > 0 && !x.ended {
			x.advance(t, 1, 0)
		}
		if x.snapshot.Progress() > 0.1 {
			t.Errorf("it held the copies until a progress of %v", x.snapshot.Progress())
		}
		x.snapshot.Close()
	}
}

func TestAReplacedChunkCountsAndIsSentFirst(t *testing.T) {
	s := newSubject(t, denseLayout(tensor.Float32, 390, 50))
	x, last := beginTransfer(t, s, 0), len(s.dense.chunks)-1
	defer x.snapshot.Close()
	must(t, s.dense.Update(last, s.gradient(rand.New(rand.NewPCG(1, 1)), last), Rule{}))
	if x.snapshot.Copied() < s.dense.ChunkBytes(last, tensor.Float32) {
		t.Errorf("the snapshot counts %d bytes", x.snapshot.Copied())
	}
	x.advance(t, 1+len(s.dense.chunks)+1, 0)
	if x.snapshot.Copied() != 0 {
		t.Errorf("after its first buffer, it holds %d bytes", x.snapshot.Copied())
	}
}

func TestADamagedSnapshotIsRefused(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	for _, layout := range []*protocol.Layout{denseLayout(tensor.Float16, 390, 50), tableLayout(table.Spec{Dim: 33, MaxAge: 9, AdmitAfter: 2})} {
		s := newSubject(t, layout)
		for _, next := range drawChanges(random, 12) {
			s.change(next, false)
		}
		x := beginTransfer(t, s, 0)
		s.pushRows(random, s.drawIDs(random), Rule{Adds: true}, false)
		x.advance(t, 1<<30, 1<<30)
		for range 100 {
			restored := newEmptySubject(t, layout)
			if restore(restored.part.Restore(), damage(random, x.inFlight)) == nil {
				t.Fatal("a damaged snapshot was restored")
			}
			restored.close()
		}
		x.finish(t)
	}
}

// damage drops, repeats or changes a piece. Each is its meta and its data.
func damage(random *rand.Rand, sound []heldPiece) (pieces [][2][]byte) {
	for _, piece := range sound {
		pieces = append(pieces, [2][]byte{piece.meta, piece.bytes()})
	}
	at := random.IntN(len(pieces))
	switch side := random.IntN(2); random.IntN(6) {
	case 0:
		return slices.Delete(pieces, at, at+1)
	case 1:
		return slices.Insert(pieces, at, pieces[at])
	default:
		changed := bytes.Clone(pieces[at][side])
		if len(changed) == 0 {
			return pieces[:at]
		}
		changed[random.IntN(len(changed))] ^= 1 << random.IntN(8)
		pieces[at][side] = changed
	}
	return pieces
}

func restore(restorer Restorer, pieces [][2][]byte) error {
	for _, piece := range pieces {
		if err := restorer.Add(piece[0], piece[1]); err != nil {
			return err
		}
	}
	return restorer.Finish()
}

func TestOnlyAFullTableCountsAsARefusal(t *testing.T) {
	s := newSubject(t, tableLayout(table.Spec{Dim: 1, MaxRows: 1}))
	must(t, pushRow(t, s.part, s.pool, s.layout.Form, 5, 1, Rule{}))
	_, exhausted := buffer.Map(1 << 60)
	if full := pushRow(t, s.part, s.pool, s.layout.Form, 6, 1, Rule{}); !Refused(full) || exhausted == nil || Refused(exhausted) {
		t.Errorf("a full table gives %v, and a lack of memory %v", full, exhausted)
	}
}

// It is large enough for its snapshot to begin with blank pieces.
func TestALargeTableIsRestoredWhole(t *testing.T) {
	s := newSubject(t, tableLayout(table.Spec{Dim: 1}))
	ids := make([]int64, 300_000)
	for i := range ids {
		ids[i] = int64(i) * 7919
	}
	s.pushRows(rand.New(rand.NewPCG(1, 1)), ids, Rule{}, false)
	x := beginTransfer(t, s, 0)
	x.finish(t)
	got, want := make([]byte, 4*len(ids)), make([]byte, 4*len(ids))
	x.restored.part.ReadRows(ids, got)
	s.part.ReadRows(ids, want)
	if !bytes.Equal(got, want) {
		t.Error("its rows differ")
	}
}

package sim

import (
	"bytes"
	"slices"

	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/published"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// publishingKinds are the messages of a publish, and of clearing up after a lost publisher.
var publishingKinds = []string{"PutBlock", "Publish", "Numbered", "Orphaned", "Fate"}

// publication is one call of publish. Its array and its manifest take a block each, in two partitions.
type publication struct {
	content []byte
	number  int64 // 0 unless the call has succeeded
}

func (t *trainer) publish(c call) {
	made := &publication{content: make([]byte, 64)}
	made.content[0] = byte(len(t.publications) + 1)
	t.publications = append(t.publications, made)
	newest, epoch := t.newestPublished(), t.copies.epoch()
	var number int64
	task, err := t.store.Publish([]versions.Array{{Name: "w", Type: "uint8", Data: made.content}}, &number)
	t.begin(c, task, err, true, func() {
		taken := slices.ContainsFunc(t.publications, func(other *publication) bool { return other.number == number })
		t.require(number > newest && number <= int64(len(t.publications)) && !taken, "%v publishes version %d, after %d", t, number, newest)
		made.number = number
		if t.copies.epoch() > epoch {
			t.tally["publish outlives an epoch"]++
		}
	})
}

func (w *world) newestPublished() (number int64) {
	for _, made := range w.publications {
		number = max(number, made.number)
	}
	return number
}

// publishedIn finds a partition's versions as a reader would, on its primary. It is nil if no loop has any.
func (w *world) publishedIn(partition int) (part *published.Part) {
	for _, p := range w.processes {
		for index := 0; part == nil && p.serves() && p.welcomed() && !p.exited && !p.writtenOff && !p.dropped && index < len(p.node.Sites()); index++ {
			if own, serves := p.node.Server(index).(*server.Server); serves {
				part = own.Published(w.group(), partition)
			}
		}
	}
	return part
}

// checkPublishedAtRest requires the newest version to be whole and no older than any that a call returned, and no draft to be left.
func (w *world) checkPublishedAtRest() {
	undecided := func(p *process) bool { return (p.writtenOff || p.frozen) && !p.dropped && !p.exited }
	if len(w.publications) == 0 || w.copies.dissolved || w.doomed || !w.elastic && w.anyDeparted() ||
		!slices.ContainsFunc(w.workers, (*trainer).lingers) || slices.ContainsFunc(w.processes, undecided) {
		return
	}
	var newest reads.Found
	if first := w.publishedIn(protocol.DirectoryPartition); first != nil {
		newest = first.Latest()
	}
	w.require(newest.Number >= w.newestPublished(), "at rest, the newest version is %d, after %d was published", newest.Number, w.newestPublished())
	for _, partition := range slices.Concat(newest.Partitions, []int{protocol.DirectoryPartition}) {
		part := w.publishedIn(partition)
		w.require(part == nil || len(part.Drafts()) == 0, "at rest, partition %d holds a draft", partition)
	}
	if newest.Number == 0 {
		return
	}
	content := w.readBlock(newest, 0)
	manifest, err := versions.ParseManifest(w.readBlock(newest, 1))
	at := slices.IndexFunc(w.publications, func(made *publication) bool { return bytes.Equal(made.content, content) })
	switch {
	case err != nil || at < 0 || manifest[0].Fingerprint != versions.FingerprintOf(content):
		w.fail("at rest, version %d is not whole", newest.Number)
	case w.publications[at].number == newest.Number:
		w.tally["newest version is whole at rest"]++
	default:
		w.require(w.publications[at].number == 0 && newest.Number > w.newestPublished(), "at rest, version %d has another's array", newest.Number)
		w.tally["version outlives its publisher's call"]++
	}
}

// readBlock gives nil for one that is missing.
func (w *world) readBlock(of reads.Found, block int) []byte {
	part := w.publishedIn(of.Partitions[block%len(of.Partitions)])
	if part == nil {
		return nil
	}
	blocks, held := part.Blocks(of.ID, []reads.Held{{Block: block}})
	if !held || blocks[0] == nil {
		return nil
	}
	return part.Piece(blocks[0].Recipe(versions.Fingerprint{}).Pieces[0].Digest)
}

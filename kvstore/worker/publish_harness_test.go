package worker_test

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/reader"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/versions"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// blob is a version's arrays end to end.
type blob []byte

func randomBlob(seed, size int) blob {
	made := make(blob, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(made)
	return made
}

// nudged differs in one byte of 200.
func (b blob) nudged(seed int) blob {
	changed := slices.Clone(b)
	for at := seed % 200; at < len(changed); at += 200 {
		changed[at]++
	}
	return changed
}

// arrays cuts it in two, within a block.
func (b blob) arrays() []versions.Array {
	cut := len(b) / 3
	return []versions.Array{
		{Name: "z", Type: "uint8", Shape: []int64{int64(len(b) - cut)}, Data: b[cut:]},
		{Name: "a", Type: "uint8", Shape: []int64{int64(cut)}, Data: b[:cut]},
	}
}

// publishesAs requires the version to get the given number.
func publishesAs(store *worker.Store, content blob, want int64) error {
	var number int64
	if err := finished(store.Publish(content.arrays(), &number)); err != nil || number == want {
		return err
	}
	return fmt.Errorf("a version got the number %d, not %d", number, want)
}

// probe makes a reader's requests one by one, over connections that it keeps.
type probe struct {
	attempt *reader.Attempt
	clients map[string]*gateway.Client
}

func probing(of *reader.Reader, work func(*probe) error) error {
	return of.Retry(context.Background(), "a probe", func(attempt *reader.Attempt) error {
		return work(&probe{attempt, map[string]*gateway.Client{}})
	})
}

func (p *probe) call(partition int, request func(reads.At) any, reply any) (data []byte, err error) {
	route := p.attempt.Routes.Partitions[partition]
	if p.clients[route.Address] == nil {
		if p.clients[route.Address], err = p.attempt.Client(route.Address); err != nil {
			return nil, err
		}
	}
	return p.clients[route.Address].Call(request(route.At), nil, reply, nil)
}

func (p *probe) latest(newerThan int64) (found reads.Found, err error) {
	_, err = p.call(0, func(at reads.At) any { return reads.Latest{At: at, NewerThan: newerThan} }, &found)
	return found, err
}

func (p *probe) plan(found reads.Found, held reads.Held) (planned reads.Planned, err error) {
	_, err = p.call(found.Partitions[held.Block%len(found.Partitions)], func(at reads.At) any {
		return reads.Plan{At: at, Version: found.ID, Blocks: []reads.Held{held}}
	}, &planned)
	return planned, err
}

var errVersionGone = fmt.Errorf("the version is gone")

// block turns a copy of held into one of a version's blocks, and counts the bytes that it took.
func (p *probe) block(found reads.Found, index int, held []byte) (result []byte, moved int, err error) {
	planned, err := p.plan(found, reads.Held{Block: index, Fingerprint: versions.FingerprintOf(held)})
	if err != nil {
		return nil, 0, err
	}
	if planned.Gone {
		return nil, 0, errVersionGone
	}
	recipe, wanted := planned.Recipes[0], []reads.Wanted{}
	for _, piece := range recipe.Pieces {
		wanted = append(wanted, reads.Wanted{Block: index, Digest: piece.Digest})
	}
	var taken reads.Taken
	data, err := p.call(found.Partitions[index%len(found.Partitions)], func(at reads.At) any { return reads.Take{At: at, Version: found.ID, Pieces: wanted} }, &taken)
	if err != nil {
		return nil, 0, err
	}
	if taken.Gone {
		return nil, 0, errVersionGone
	}
	result, moved = slices.Clone(held), len(data)
	for _, piece := range recipe.Pieces {
		if versions.DigestOf(data[:piece.Bytes]) != piece.Digest {
			return nil, 0, fmt.Errorf("a piece of block %d has another digest", index)
		}
		if !recipe.Deltas {
			result = data
		} else if err := versions.Patch(result, data[:piece.Bytes]); err != nil {
			return nil, 0, err
		}
		data = data[piece.Bytes:]
	}
	if versions.FingerprintOf(result) != recipe.Result {
		return nil, 0, fmt.Errorf("block %d has another fingerprint", index)
	}
	return result, moved, nil
}

// copied is a version as a probe got it. moved counts the bytes that its arrays took.
type copied struct {
	reads.Found
	content  blob
	manifest versions.Manifest
	moved    int
}

func (p *probe) copyOf(found reads.Found, held blob) (got copied, err error) {
	got.Found = found
	var listing []byte
	for index := range found.Blocks() {
		own := held[min(len(held), index*versions.BlockBytes):min(len(held), (index+1)*versions.BlockBytes)]
		block, moved, err := p.block(found, index, own)
		switch {
		case err != nil:
			return got, err
		case index < found.ArrayBlocks():
			got.content = append(got.content, block...)
			got.moved += moved
		default:
			listing = append(listing, block...)
		}
	}
	got.manifest, err = versions.ParseManifest(listing)
	return got, err
}

// newestIs requires the newest version to have a number and a content.
func newestIs(t reporter, from *reader.Reader, number int64, want, held blob) (got copied) {
	t.Helper()
	check(t, probing(from, func(p *probe) error {
		found, err := p.latest(0)
		if err == nil {
			got, err = p.copyOf(found, held)
		}
		for _, client := range p.clients {
			if err == nil {
				_, err = client.Call(reads.Unpin{}, nil, nil, nil)
			}
		}
		return err
	}))
	if got.Number != number || !bytes.Equal(got.content, want) {
		t.Fatalf("the newest version is %d, of %d bytes, and is not version %d, of %d", got.Number, len(got.content), number, len(want))
	}
	return got
}

func storedOn(nodes ...*node.Node) (bytes int) {
	for _, each := range nodes {
		bytes += statsOf(each).StoredBytes
	}
	return bytes
}

// copiesAreEqual reports whether each partition has two copies among the nodes, with one fingerprint. They run one loop.
func copiesAreEqual(group uint64, nodes ...*node.Node) bool {
	byPartition := map[int][]uint64{}
	for _, each := range nodes {
		each.OnLoop(0, func(own node.Server) {
			for partition, hash := range own.(*server.Server).Fingerprints(group) {
				byPartition[partition] = append(byPartition[partition], hash)
			}
		})
	}
	differ := func(hashes []uint64) bool { return len(hashes) != 2 || hashes[0] != hashes[1] }
	return len(byPartition) > 0 && !slices.ContainsFunc(slices.Collect(maps.Values(byPartition)), differ)
}

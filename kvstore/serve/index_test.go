package serve

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/checkpoint"
)

func TestAnIndexFindsWhatAMapDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, count := range []int{0, 1, 9, 1000, 2*stripeBuckets*bucketIDs + 5} {
		ids, expected := make([]int64, count+count/4), map[int64]int64{}
		for row := range ids {
			switch ids[row] = int64(random.Uint64()); {
			case row < count:
				expected[ids[row]] = int64(row)
			case row%2 == 0: // removed, and then added again
				ids[row] = ids[row-count]
			default:
				expected[ids[row]] = removed
			}
		}
		expected[int64(random.Uint64())] = unmentioned
		path := filepath.Join(t.TempDir(), "ids")
		if err := os.WriteFile(path, tensor.BytesOf(ids), 0o600); err != nil {
			t.Fatal(err)
		}
		file, err := os.Open(path)
		if err != nil {
			t.Fatal(err)
		}
		lists := idLists{checkpoint.Region{File: file, Bytes: 8 * int64(count)}, checkpoint.Region{File: file, Offset: 8 * int64(count), Bytes: 8 * int64(count/4)}}
		made, err := newIndex(context.Background(), lists, []string{t.TempDir(), ""}[count/9%2])
		if err != nil {
			t.Fatal(err)
		}
		for id, row := range expected {
			if found := made.find(id); found != row {
				t.Fatalf("among %d ids, %d is at %d instead of %d", count, id, found, row)
			}
		}
		made.release()
		_ = file.Close()
	}
}

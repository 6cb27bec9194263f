package table

import (
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strconv"
	"testing"
)

const benchmarkDim, benchmarkIDs = 64, 2000

// grow pushes the ids below count, and calls grown after each round.
func grow(b *testing.B, table *Table, count int, grown func(rows int)) {
	ids, slots := sequence(0, benchmarkIDs), make([]int32, benchmarkIDs)
	for rows := benchmarkIDs; rows <= count; rows += benchmarkIDs {
		must(b, table.Round(ids, nil, slots))
		for i := range ids {
			ids[i] += benchmarkIDs
		}
		grown(rows)
	}
}

// zipfBatches are too many to stay in the caches, and their popular rows are scattered over the table.
func zipfBatches(rows int) [][]int64 {
	zipf := rand.NewZipf(rand.New(rand.NewPCG(1, 1)), 1.1, 1, uint64(rows-1))
	batches := make([][]int64, 1000)
	for i := range batches {
		for seen := map[uint64]bool{}; len(seen) < benchmarkIDs; {
			if rank := zipf.Uint64(); !seen[rank] {
				seen[rank], batches[i] = true, append(batches[i], int64(rank*2654435761%uint64(rows)))
			}
		}
	}
	return batches
}

func BenchmarkZipf(b *testing.B) {
	into, slots := make([]float32, benchmarkIDs*benchmarkDim), make([]int32, benchmarkIDs)
	for _, rows := range []int{1e6, 1e7} {
		for _, evict := range []bool{false, true} {
			b.Run(fmt.Sprintf("rows=%d/evict=%v", rows, evict), func(b *testing.B) {
				table, batches := open(b, Spec{Dim: benchmarkDim, MaxRows: int64(rows), Evict: evict}, 1), zipfBatches(rows)
				grow(b, table, rows, func(int) {})
				b.Run("read", func(b *testing.B) {
					for i := 0; b.Loop(); i++ {
						table.Read(batches[i%len(batches)], into)
					}
				})
				b.Run("round", func(b *testing.B) {
					for i := 0; b.Loop(); i++ {
						must(b, table.Round(batches[i%len(batches)], nil, slots))
					}
				})
			})
		}
	}
}

func BenchmarkFirstValues(b *testing.B) {
	ids, into := sequence(0, benchmarkIDs), make([]float32, benchmarkIDs*benchmarkDim)
	for _, initializer := range []Initializer{Zeros, Uniform, Normal} {
		b.Run(initializer.String(), func(b *testing.B) {
			table := open(b, Spec{Dim: benchmarkDim, Initializer: initializer, Scale: 1}, 1)
			for b.Loop() {
				table.Read(ids, into)
			}
		})
	}
}

var peakPattern = regexp.MustCompile(`VmHWM:\s*(\d+) kB`)

func peakResidentBytes(b *testing.B) float64 {
	text, err := os.ReadFile("/proc/self/status")
	must(b, err)
	kilobytes, err := strconv.ParseFloat(string(peakPattern.FindSubmatch(text)[1]), 64)
	must(b, err)
	return kilobytes * 1024
}

// BenchmarkGrowth reports the worst ratio of peak resident memory to raw rows, from 1M rows to 10M.
func BenchmarkGrowth(b *testing.B) {
	worst := 0.0
	for b.Loop() {
		if err := os.WriteFile("/proc/self/clear_refs", []byte("5"), 0); err != nil {
			b.Skipf("cannot reset the peak of resident memory: %v", err)
		}
		before, cells := peakResidentBytes(b), 0
		table := open(b, Spec{Dim: benchmarkDim, MaxRows: 1e7, Evict: true}, 1)
		grow(b, table, 1e7, func(rows int) {
			// The ratio peaks where the index has just grown.
			if rows == 1e6 || rows > 1e6 && cells != len(table.rows.index.items) {
				worst = max(worst, (peakResidentBytes(b)-before)/float64(rows*benchmarkDim*4))
			}
			cells = len(table.rows.index.items)
		})
		table.Free()
	}
	b.ReportMetric(worst, "resident/raw")
}

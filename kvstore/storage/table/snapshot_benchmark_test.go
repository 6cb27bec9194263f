package table

import (
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/buffer"
)

// BenchmarkSnapshot copies a table while a round follows every 64 pieces. It reports the longest call at either end.
func BenchmarkSnapshot(b *testing.B) {
	const rows = 10_000_000
	spec := Spec{Dim: 16, MaxAge: 1 << 30}
	table, pool := New(spec, 1), new(buffer.Pool)
	defer table.Free()
	defer pool.Close()
	grow(b, table, rows, func(int) {})
	batches := zipfBatches(rows)
	var longest time.Duration
	timed := func(work func() error) {
		began := time.Now()
		if err := work(); err != nil {
			b.Fatal(err)
		}
		longest = max(longest, time.Since(began))
	}
	copied := 0
	for b.Loop() {
		var snapshot *Snapshot
		timed(func() error {
			snapshot = table.Snapshot(pool)
			return nil
		})
		b.SetBytes(int64(snapshot.bytes))
		restored := New(spec, 1)
		rebuilder := restored.Rebuild()
		for piece := 0; ; piece++ {
			if ids := batches[piece/64%len(batches)]; piece%64 == 0 {
				timed(func() error { return table.Round(ids, nil, make([]int32, len(ids))) })
				copied = max(copied, snapshot.Copied())
			}
			var meta []byte
			var data *buffer.Buffer
			timed(func() (err error) {
				meta, data, err = snapshot.Next()
				return err
			})
			if meta == nil {
				break
			}
			timed(func() error {
				if data == nil {
					return rebuilder.Add(meta, nil)
				}
				defer data.Release()
				return rebuilder.Add(meta, data.Data)
			})
		}
		timed(rebuilder.Finish)
		snapshot.Close()
		restored.Free()
	}
	b.ReportMetric(longest.Seconds()*1e3, "longest-ms")
	b.ReportMetric(float64(copied)/(1<<20), "copied-MiB")
}

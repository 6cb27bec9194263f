package storage

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/storage/scratch"
	"github.com/gradwire/gradwire/kvstore/storage/table"
)

// realDisk is a memoryDisk with real files. Its transfers run on the caller's thread, so their time counts.
type realDisk struct {
	*memoryDisk
	folder string
}

func (d realDisk) Create() (table.File, error) { return scratch.Create(d.folder) }

func (d realDisk) NewIndex() table.Index { return scratch.NewIndex(d.folder) }

// BenchmarkAStepOfZipfIDs is a server's work for a pull and a push of 8,192 ids, under Adagrad.
func BenchmarkAStepOfZipfIDs(b *testing.B) {
	const height, dim, batch = 500_000, 64, 8192
	for name, spec := range map[string]table.Spec{
		"float32": {Dim: dim}, "float16": {Dim: dim, DType: table.Float16},
		"rows on disk": {Dim: dim, MaxMemory: height * (8*dim/10 + 44)}, "rows and ids on disk": {Dim: dim, MaxMemory: height * 8 * dim / 10},
	} {
		b.Run(name, func(b *testing.B) {
			disk, pool, layout := realDisk{newMemoryDisk(), b.TempDir()}, new(buffer.Pool), tableLayout(spec)
			rows := NewTable(pool, disk, layout)
			defer pool.Close()
			defer disk.drain()
			defer rows.Free()
			adagrad, _ := optim.New("adagrad", nil)
			gradients, out, sum := drawValues(rand.New(rand.NewPCG(1, 1)), tensor.Float32, 256*dim), make([]byte, 4*dim*batch), new(RowSum)
			step := func(ids []int64) {
				var push RowPush
				defer push.Release()
				for wait := new(table.Fetch); !rows.FetchIDs(wait, ids); {
					disk.drain()
				}
				rows.ReadRows(ids, out)
				for some := range slices.Chunk(ids, 256) {
					_ = push.Append(pool, layout.Form, tensor.Float32, protocol.RowBatch{IDs: some, Rows: gradients[:4*dim*len(some)]})
				}
				for wait := new(table.Fetch); !rows.FetchPushes(wait, []*RowPush{&push}); {
					disk.drain()
				}
				sum.Sum(layout.Form, []*RowPush{&push})
				if err := rows.UpdateRows(sum, Rule{Optimizer: adagrad}); err != nil {
					b.Fatal(err)
				}
				disk.drain()
			}
			for ids := range slices.Chunk(idRun(0, height), batch) {
				step(ids)
			}
			zipf, ids := rand.NewZipf(rand.New(rand.NewPCG(1, 1)), 1.05, 1, height-1), make([]int64, batch)
			for b.Loop() {
				b.StopTimer()
				for i := range ids {
					ids[i] = int64(zipf.Uint64()) * 2_654_435_761 % height
				}
				b.StartTimer()
				step(ids)
			}
			b.ReportMetric(float64(rows.rows.Stats().Fetched)/float64(b.N), "fetched/op")
		})
	}
}

// BenchmarkALoad is a server's work for 2 million saved rows of 16 columns, in no order.
func BenchmarkALoad(b *testing.B) {
	const height, dim, batch = 2_000_000, 16, 4096
	for name, spec := range map[string]table.Spec{"in memory": {Dim: dim}, "on disk": {Dim: dim, MaxMemory: height * 4 * dim / 10}} {
		b.Run(name, func(b *testing.B) {
			heads, data, random := make([]int64, 2*batch), make([]byte, 4*dim*batch), rand.New(rand.NewPCG(1, 1))
			for b.Loop() {
				disk := realDisk{newMemoryDisk(), b.TempDir()}
				rows := NewTable(new(buffer.Pool), disk, tableLayout(spec))
				for range height / batch {
					for i := range batch {
						heads[2*i] = random.Int64()
					}
					request := &protocol.ImportTable{Heads: tensor.BytesOf(heads), Data: data}
					for wait := new(table.Fetch); !rows.FetchRequest(wait, request); {
						disk.drain()
					}
					if err := rows.Serve(request, nil); err != nil {
						b.Fatal(err)
					}
				}
				b.ReportMetric(float64(rows.rows.Stats().Stalls), "stalls")
				rows.Free()
				disk.drain()
			}
		})
	}
}

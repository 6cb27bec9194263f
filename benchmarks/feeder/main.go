// Command feeder times a server's updates with a given number of loops, for the loops section.
//
// The server is a real node of a real job. Each of its loops gets a link on which a generator replays one worker's
// pushes from memory, so the cores go to the server. The weights are checked at the end.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"time"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/optim"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

var (
	rendezvous = flag.String("rendezvous", "", "where the job meets")
	steps      = flag.Int("steps", 1, "pushes of each key in a sample")
	samples    = flag.Int("samples", 1, "samples of each work with each number of loops")
)

const (
	learningRate = 0.001
	denseKeys    = 16
	keyElements  = 1 << 18
	// Each step pushes one of batches disjoint sets of rows.
	batches, batchRows, rowWidth = 16, 16384, 64
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// startServer returns the loops of a job's only server.
func startServer(loops int) (sites []*node.Site) {
	getenv := func(name string) string { return map[string]string{"GRADWIRE_THREADS": strconv.Itoa(loops)}[name] }
	arguments := func(role config.Role) config.Arguments {
		return config.Arguments{Role: role, NumWorkers: 1, NumServers: 1, Rendezvous: fmt.Sprint(*rendezvous, loops),
			Token: os.Getenv("GRADWIRE_TOKEN"), TimeoutSeconds: 60}
	}
	installed := make(chan *node.Site, loops)
	must(node.RunScheduler(must(config.Resolve(arguments(config.Scheduler), getenv))))
	must(worker.NewProcess().RunServer(must(config.Resolve(arguments(config.Server), getenv)), func(site *node.Site) node.Server {
		installed <- site
		return server.Install(site)
	}))
	must(worker.Open(worker.NewProcess(), worker.Options{Type: worker.DistSync, Arguments: arguments(config.Worker), Getenv: getenv, Staleness: config.Unset}))
	for range loops {
		sites = append(sites, <-installed)
	}
	return sites
}

// contender is one work on one server.
type contender struct {
	sites      []*node.Site
	generators []*generator
	partitions placement.Map
	group      uint64
	keys       []*protocol.Layout
	rule       protocol.Rule
	rows       [][batches][][]byte // by part and batch: payloads
	turn       uint64
}

func newContender(sites []*node.Site, group uint64, class string) *contender {
	c := &contender{sites: sites, partitions: placement.NewMap([]int{len(sites)}), group: group}
	c.rule.Optimizer = must(optim.New(class, map[string]float64{"lr": learningRate})).Encoded()
	for _, site := range sites {
		g := &generator{done: make(chan []byte, 1)}
		c.generators = append(c.generators, g)
		site.Loop.Do(func() { site.Loop.PeerAt(0, int(group)).Attach(g) })
		g.add(protocol.Address{Group: group, Epoch: protocol.StaticEpoch}, &protocol.Greet{GroupSpec: protocol.GroupSpec{Members: []int{0}, Servers: []int{1}}})
	}
	return c
}

func (c *contender) add(key *protocol.Layout, part placement.Part, message protocol.Message) {
	c.generators[c.partitions.Owners[part.Partition].Loop].add(protocol.Address{Group: c.group, Epoch: protocol.StaticEpoch, Key: key.ID, Partition: part.Partition}, message)
}

func (c *contender) create(key *protocol.Layout) {
	c.keys = append(c.keys, key)
	for _, part := range key.Parts {
		c.add(key, part, &protocol.Create{Layout: key})
		for range part.Chunks {
			c.add(key, part, new(protocol.Fill))
		}
	}
}

var ones = tensor.BytesOf(slices.Repeat([]float32{1}, wire.MaxPayloadBytes/4))

func (c *contender) createDense() *contender {
	balancer := placement.NewBalancer(c.partitions)
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{keyElements}}
	grid := placement.GridOf(spec, false)
	for id := range uint32(denseKeys) {
		c.create(&protocol.Layout{Name: fmt.Sprint(id), ID: id, Form: protocol.Form{Spec: spec}, Grid: grid, Parts: balancer.Place(grid, spec.DType)})
	}
	return c
}

func (c *contender) createTable() *contender {
	key := &protocol.Layout{Name: "0", Form: protocol.TableForm(table.Spec{Dim: rowWidth}), Parts: placement.NewBalancer(c.partitions).PlaceTable(false)}
	c.create(key)
	format := key.PushFormat(tensor.Float32)
	c.rows = make([][batches][][]byte, len(key.Parts))
	for batch := range batches {
		ids := make([][]int64, len(key.Parts))
		for row := range int64(batchRows) {
			id := row*batches + int64(batch)
			ids[key.PartOfRow(id)] = append(ids[key.PartOfRow(id)], id)
		}
		for part := range ids {
			for some := range slices.Chunk(ids[part], format.PerFrame()) {
				c.rows[part][batch] = append(c.rows[part][batch], slices.Concat(tensor.BytesOf(some), ones[:len(some)*format.RowBytes]))
			}
		}
	}
	return c
}

func (c *contender) push(key *protocol.Layout, index int) {
	round, part := protocol.Round{Turn: c.turn}, key.Parts[index]
	if key.Table == nil {
		for chunk := part.First; chunk < part.End(); chunk++ {
			c.add(key, part, &protocol.Push{Round: round, Chunk: chunk, Rule: c.rule, Data: ones[:4*key.Grid.Length(chunk)]})
		}
		return
	}
	payloads := c.rows[index][c.turn%batches]
	for i, data := range payloads {
		c.add(key, part, &protocol.PushRows{Round: round, Count: len(data) / (8 + 4*rowWidth), Rule: c.rule, Last: i == len(payloads)-1, Data: data})
	}
}

// sample returns the seconds that a step takes, having checked a weight on each loop.
func (c *contender) sample(steps int) float64 {
	for range steps {
		for _, key := range c.keys {
			for index := range key.Parts {
				c.push(key, index)
			}
		}
		c.turn++
	}
	key := c.keys[0]
	for _, part := range key.Parts {
		var request protocol.Message = &protocol.Export{Chunk: part.First, Bytes: 4 * key.Grid.ChunkElements}
		if key.Table != nil {
			request = &protocol.ScanRows{Count: 1}
		}
		c.generators[c.partitions.Owners[part.Partition].Loop].add(protocol.Address{Group: c.group, Epoch: protocol.StaticEpoch, Partition: part.Partition, Ticket: 1}, request)
	}
	began := time.Now()
	for i, site := range c.sites {
		site.Loop.Do(c.generators[i].start)
	}
	for _, g := range c.generators {
		data := <-g.done
		if got, want := tensor.View[float32](data)[len(data)/4-1], c.expected(); math.Abs(float64(got)/want-1) > 0.01 {
			log.Fatalf("a weight is %v after %d steps, not %v", got, c.turn, want)
		}
	}
	return time.Since(began).Seconds() / float64(steps)
}

// expected is a weight after gradients of 1. Adam then moves by its rate, and Adagrad by that over the root of the count.
func (c *contender) expected() (weight float64) {
	if c.keys[0].Table == nil {
		return -learningRate * float64(c.turn)
	}
	for count := range (c.turn + batches - 1) / batches {
		weight -= learningRate / math.Sqrt(float64(count+1))
	}
	return weight
}

func main() {
	flag.Parse()
	contenders := map[string]*contender{}
	for _, loops := range []int{1, 2} {
		sites := startServer(loops)
		contenders[fmt.Sprint("dense ", loops)] = newContender(sites, 1, "adam").createDense()
		contenders[fmt.Sprint("rows ", loops)] = newContender(sites, 2, "adagrad").createTable()
	}
	seconds := map[string][]float64{}
	for _, c := range contenders {
		c.sample(batches)
	}
	for range *samples {
		for _, name := range slices.Sorted(maps.Keys(contenders)) {
			seconds[name] = append(seconds[name], contenders[name].sample(*steps))
		}
	}
	must(0, json.NewEncoder(os.Stdout).Encode(seconds))
}

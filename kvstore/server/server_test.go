package server_test

import (
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/loopback"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/placement"
	"github.com/gradwire/gradwire/kvstore/protocol"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// These tests play a group's workers by hand, on one loop of a real server.

const group = 77

// recorder is a link that keeps what the server sends.
type recorder struct {
	loopback.Link
	decoder protocol.Decoder
	got     []protocol.Message
}

func (r *recorder) Send(frame *wire.Frame, lender transport.Lender) {
	_, message, _ := r.decoder.Decode(frame)
	r.got = append(r.got, protocol.Clone(message))
	if lender != nil {
		lender.Release()
	}
}

type rig struct {
	t       *testing.T
	site    *node.Site
	server  node.Server
	members [2]recorder
}

// The members speak from a loop that the real workers do not have.
const memberLoop = 5

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// start returns the second of the server's two loops, which owns the odd partitions.
func start(t *testing.T) *rig {
	r, installed := &rig{t: t}, make(chan struct{})
	getenv := func(name string) string {
		return map[string]string{"GRADWIRE_THREADS": "2", "GRADWIRE_LOG": "error"}[name]
	}
	rendezvous := "file://" + filepath.Join(t.TempDir(), "job")
	arguments := func(role config.Role, rank int) config.Arguments {
		return config.Arguments{Role: role, Rank: rank, NumWorkers: 2, NumServers: 1, Rendezvous: rendezvous, Token: "the tests' own token", TimeoutSeconds: 60}
	}
	t.Cleanup(must(node.RunScheduler(must(config.Resolve(arguments(config.Scheduler, 0), getenv)))).Cancel)
	t.Cleanup(must(worker.NewProcess().RunServer(must(config.Resolve(arguments(config.Server, 0), getenv)), func(site *node.Site) node.Server {
		made := server.Install(site)
		if site.Loop.Index == 1 {
			r.site, r.server = site, made
			close(installed)
		}
		return made
	})).Done.Cancel)
	for rank := range r.members {
		options := worker.Options{Type: worker.DistSync, Arguments: arguments(config.Worker, rank), Getenv: getenv, Staleness: config.Unset}
		t.Cleanup(must(worker.Open(worker.NewProcess(), options)).Node.Done.Cancel)
	}
	<-installed
	for rank := range r.members {
		r.site.Loop.Do(func() { r.site.Loop.PeerAt(rank, memberLoop).Attach(&r.members[rank]) })
	}
	return r
}

func (r *rig) sendAt(rank int, address protocol.Address, message protocol.Message) (err error) {
	var frame wire.Frame
	new(protocol.Encoder).Encode(&frame, wire.ServiceKeyServer, address, message)
	r.site.Loop.Do(func() { err = r.site.Loop.Dispatch(r.site.Loop.PeerAt(rank, memberLoop), &frame) })
	return err
}

func (r *rig) send(rank int, messages ...protocol.Message) {
	r.t.Helper()
	for _, message := range messages {
		if err := r.sendAt(rank, protocol.Address{Group: group, Epoch: 1, Partition: 1}, message); err != nil {
			r.t.Fatal(err)
		}
	}
}

func (r *rig) want(rank int, expected ...protocol.Message) {
	r.t.Helper()
	var got []protocol.Message
	r.site.Loop.Do(func() { got, r.members[rank].got = r.members[rank].got, nil })
	if !slices.EqualFunc(got, expected, func(a, b protocol.Message) bool { return reflect.DeepEqual(a, protocol.Clone(b)) }) {
		r.t.Errorf("rank %d got %+v, want %+v", rank, got, expected)
	}
}

var greeting = &protocol.Greet{GroupSpec: protocol.GroupSpec{Members: []int{0, 1}, Servers: []int{2}}}

func create(partition int) *protocol.Create {
	spec := tensor.Spec{DType: tensor.Float32, Shape: []int64{1}}
	return &protocol.Create{Layout: &protocol.Layout{Name: "w", Form: protocol.Form{Spec: spec}, Parts: []placement.Part{{Partition: partition, Chunks: 1}}}}
}

func one(value float32) []byte { return tensor.BytesOf([]float32{value}) }

func TestARoundIsSummedAndItsWaitIsSeen(t *testing.T) {
	r := start(t)
	r.send(0, greeting, create(1), new(protocol.Fill), &protocol.Push{Data: one(1), ThenPull: true})
	r.want(0)
	r.site.Loop.Do(func() {
		if waits := slices.Collect(r.server.OpenRounds()); len(waits) != 1 || !slices.Equal(waits[0].Awaiting, []int{1}) {
			t.Errorf("the open rounds are %+v", waits)
		}
	})
	r.send(1, greeting, &protocol.Push{Data: one(2)})
	r.want(0, &protocol.Value{Credit: protocol.Credit{Closed: 1}, Data: one(3)})
	r.site.Loop.Do(func() {
		stored := r.server.StoredBytes()
		r.server.Dissolved(group)
		if stored != 4 || r.server.StoredBytes() != 0 || r.server.ClosedRounds() != 1 {
			t.Errorf("it stored %d bytes, then %d, and closed %d rounds", stored, r.server.StoredBytes(), r.server.ClosedRounds())
		}
	})
}

func TestNewsWaitsForAMembersGreeting(t *testing.T) {
	r, forfeit := start(t), protocol.Forfeit{Cause: status.Errorf(status.Mismatch, "wrong shape")}
	r.send(0, greeting, create(1), new(protocol.Fill), &forfeit)
	r.want(0, &protocol.Fault{Forfeit: forfeit})
	r.want(1)
	r.send(1, greeting)
	r.want(1, &protocol.Fault{Forfeit: forfeit})
}

func TestMisaddressedMessagesBreakTheProtocol(t *testing.T) {
	r := start(t)
	r.send(0, greeting, create(1), new(protocol.Fill))
	for what, err := range map[string]error{
		"another epoch":            r.sendAt(0, protocol.Address{Group: group, Epoch: 2, Partition: 1}, new(protocol.Pull)),
		"another loop's partition": r.sendAt(0, protocol.Address{Group: group, Epoch: 1, Partition: 2}, create(2)),
		"an unknown key":           r.sendAt(0, protocol.Address{Group: group, Epoch: 1, Partition: 1, Key: 9}, new(protocol.Pull)),
		"no greeting":              r.sendAt(1, protocol.Address{Group: group, Epoch: 1, Partition: 1}, new(protocol.Pull)),
	} {
		if err == nil {
			t.Errorf("a message with %s was taken", what)
		}
	}
	r.want(0)
}

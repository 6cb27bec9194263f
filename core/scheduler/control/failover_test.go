package control

import (
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
)

var silent = slog.New(slog.DiscardHandler)

func unrecorded() func() { return func() {} }

// rank stands for a worker: it has a session and a data port.
type rank struct {
	*Connection
	dataPort *transport.Listener
}

// trio is a job of three workers whose scheduler is replicated. All are in one elastic group.
type trio struct {
	*testing.T
	settings config.Config
	first    *Service
	ranks    [3]*rank
}

// formTrio lets route change where the workers look for the scheduler.
func formTrio(t *testing.T, at config.Rendezvous, embedded bool, peerTimeout time.Duration, route func(*config.Config)) *trio {
	j := &trio{T: t, settings: settingsAt("", peerTimeout)}
	j.settings.NumWorkers, j.settings.Replicas, j.settings.Rendezvous = len(j.ranks), 2, at
	host := config.Unset
	if embedded {
		host, j.settings.Role = 0, config.Worker
	}
	var err error
	j.first, err = Serve(j.settings, host, silent)
	Check(t, err)
	t.Cleanup(func() { killVoter(j.first) })
	j.settings.Rendezvous = j.first.Rendezvous
	if route != nil {
		route(&j.settings)
	}
	for id := range j.ranks {
		if id == host {
			j.apply(id, j.first.Connect())
		} else {
			j.apply(id, j.dial())
		}
	}
	for id := range j.ranks {
		j.open(id)
	}
	j.meet()
	return j
}

func (j *trio) dial() (connection *Connection) {
	settings := j.settings
	settings.Role = config.Worker
	eventually(j.T, "a session", func() bool {
		connection, _ = Dial(j.Context(), settings)
		return connection != nil
	})
	return connection
}

func (j *trio) apply(id int, connection *Connection) {
	joined := &rank{connection, listen(j.T, func(socket *transport.Socket) { _ = socket.Close() })}
	j.Cleanup(joined.kill)
	j.ranks[id] = joined
	connection.Volunteer(silent, unrecorded)
	connection.Send(scheduler.Message{Kind: scheduler.Join, Application: &scheduler.Application{
		Rank: id, Size: j.settings.Size(), Contact: scheduler.Contact{TCP: joined.dataPort.Address().String()},
	}})
}

func (j *trio) open(id int) {
	expect(j.T, j.ranks[id].Channel, scheduler.Welcome)
	j.ranks[id].Send(scheduler.Message{Kind: scheduler.Open, Group: 1, Spec: &scheduler.GroupSpec{Members: []int{0, 1, 2}, Elastic: true}})
}

func (j *trio) living() []*rank {
	return slices.DeleteFunc(slices.Clone(j.ranks[:]), func(r *rank) bool { return r == nil })
}

// meet has every rank ask some questions, and checks that each is answered once and in order. during runs meanwhile.
func (j *trio) meet(during ...func()) {
	j.Helper()
	const questions = 30
	for number := range questions {
		for _, each := range j.living() {
			each.Send(scheduler.Message{Kind: scheduler.Inquire, Group: 1, Text: strconv.Itoa(number)})
		}
		if number == questions/2 && len(during) > 0 {
			during[0]()
		}
	}
	for _, each := range j.living() {
		for number := range questions {
			if got := expect(j.T, each.Channel, scheduler.Awaited).Text; got != strconv.Itoa(number) {
				j.Fatalf("the answer to question %s came in place of that to %d", got, number)
			}
		}
	}
}

// killVoter ends a service as the death of its process would.
func killVoter(s *Service) {
	s.step(func() {
		s.abandonSessions()
		s.closed = true
	})
	kill(s.own.Channel)
	for _, listener := range s.listeners {
		listener.Close()
	}
	_ = s.Close()
}

func (r *rank) voter() *Service {
	r.seating.Lock()
	defer r.seating.Unlock()
	return r.seat
}

func (r *rank) kill() {
	r.Volunteer(nil, nil)
	if seat := r.voter(); seat != nil {
		killVoter(seat)
	}
	kill(r.Channel)
	r.Channel.Close()
	r.dataPort.Close()
}

func (j *trio) kill(id int) {
	j.ranks[id].kill()
	j.ranks[id] = nil
}

// leader waits until a rank leads three voters, which all know it.
func (j *trio) leader() (id int) {
	j.Helper()
	eventually(j.T, "three voters", func() bool {
		id = slices.IndexFunc(j.ranks[:], func(r *rank) (leads bool) {
			if seat := r.voter(); seat != nil {
				_, leads = seat.running()
			}
			return leads
		})
		return id >= 0 && !slices.ContainsFunc(j.living(), func(r *rank) (behind bool) {
			seat := r.voter()
			return seat == nil || !seat.step(func() {
				members := seat.voter.Membership()
				behind = len(members.Members) != len(j.ranks)
				for _, other := range j.ranks {
					member, _ := members.Find(other.id)
					behind = behind || !member.Votes
				}
			}) || behind
		})
	})
	return id
}

func (j *trio) expectCensus() {
	j.Helper()
	surveyor := j.dial()
	defer surveyor.Close()
	surveyor.Send(scheduler.Message{Kind: scheduler.Survey})
	if census := expect(j.T, surveyor.Channel, scheduler.Counted).Census; !census.Formed {
		j.Fatal("the rendezvous leads to another job")
	}
}

// finish has each rank leave as soon as it is released.
func (j *trio) finish() {
	j.Helper()
	for _, each := range j.living() {
		each.Send(scheduler.Message{Kind: scheduler.Leave, Group: 1})
		each.Send(scheduler.Message{Kind: scheduler.Finish})
	}
	for _, each := range slices.Backward(j.living()) {
		Check(j.T, expect(j.T, each.Channel, scheduler.Released).Failure.Err())
		each.Close()
	}
}

func expectSuccess(t *testing.T, of *Service) {
	t.Helper()
	select {
	case <-of.Ended():
		Check(t, of.Close())
	case <-time.After(Patience):
		t.Fatal("the scheduler outlived its job")
	}
}

func eachRendezvous(t *testing.T, test func(*testing.T, config.Rendezvous)) {
	for name, at := range map[string]config.Rendezvous{"address": {Address: "127.0.0.1:0"}, "file": {File: filepath.Join(t.TempDir(), "job")}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, at)
		})
	}
}

func TestOneLeaderAfterAnotherIsKilledAndReplaced(t *testing.T) {
	eachRendezvous(t, func(t *testing.T, at config.Rendezvous) {
		j := formTrio(t, at, true, Patience, nil)
		for range 4 {
			victim := j.leader()
			j.meet(func() { j.kill(victim) })
			// With the peer timeout as long as the test's patience, only its port can show the death.
			eventually(t, "the loss", func() bool {
				surveyor := j.dial()
				defer surveyor.Close()
				surveyor.Send(scheduler.Message{Kind: scheduler.Survey})
				return expect(t, surveyor.Channel, scheduler.Counted).Census.Nodes[victim].State == "lost"
			})
			j.apply(victim, j.dial())
			j.open(victim)
		}
		j.meet()
		j.finish()
		if _, err := os.Stat(at.File); at.File != "" && err == nil {
			t.Error("the rendezvous file was left behind")
		}
	})
}

func TestASchedulerThatStartsAgainFindsItsJob(t *testing.T) {
	eachRendezvous(t, func(t *testing.T, at config.Rendezvous) {
		j := formTrio(t, at, false, Patience, nil)
		j.meet(func() { killVoter(j.first) })
		j.leader()
		j.expectCensus()
		if second, err := Serve(j.settings, config.Unset, silent); !errors.Is(err, ErrTaken) {
			_ = second.Close()
			t.Fatalf("a second job began, with %v", err)
		}
		second, err := StandBy(t.Context(), j.settings, nil, silent, unrecorded)
		Check(t, err)
		defer killVoter(second)
		eventually(t, "its seat", func() bool {
			member, _ := second.own.voters.latest().Find(second.self)
			return member.Votes
		})
		j.meet()
		j.finish()
		expectSuccess(t, second)
	})
}

func TestASecondJobsSchedulerIsNotTakenForAReplacement(t *testing.T) {
	eachRendezvous(t, func(t *testing.T, at config.Rendezvous) {
		j := formTrio(t, at, false, Patience, nil)
		refused := func(settings config.Config, while string) {
			t.Helper()
			second, err := StandBy(t.Context(), settings, nil, silent, unrecorded)
			if err == nil {
				killVoter(second)
			}
			if !errors.Is(err, ErrTaken) {
				t.Fatalf("a scheduler got %v, while %s", err, while)
			}
		}
		refused(j.settings, "the first one led")
		j.meet(func() { killVoter(j.first) })
		j.leader()
		j.expectCensus()
		larger := j.settings
		larger.NumWorkers++
		refused(larger, "the job had another size")
		replacement, err := StandBy(t.Context(), j.settings, nil, silent, unrecorded)
		Check(t, err)
		defer killVoter(replacement)
		eventually(t, "a refusal while the replacement follows", func() bool {
			second, err := StandBy(t.Context(), j.settings, nil, silent, unrecorded)
			if err == nil {
				_ = second.Close()
			}
			return errors.Is(err, ErrTaken)
		})
	})
}

// serveTorchStore stands for torch's store, with one key.
func serveTorchStore(t *testing.T) string {
	var value atomic.Value
	value.Store([]byte("-"))
	return listen(t, func(socket *transport.Socket) {
		go func() {
			defer socket.Close()
			_, err := io.CopyN(io.Discard, socket, 5)
			for query := make([]byte, 1); err == nil; {
				if _, err = io.ReadFull(socket, query); err != nil {
					return
				}
				var last []byte
				for range 1 + query[0] { // a set has 2 arguments, and a compare-and-set 3
					var length uint64
					err = binary.Read(socket, binary.NativeEndian, &length)
					last = make([]byte, length)
					_, _ = io.ReadFull(socket, last)
				}
				if query[0] == torchSet {
					value.Store(last)
					continue
				}
				held := value.Load().([]byte)
				_, _ = socket.Write(append(binary.NativeEndian.AppendUint64(nil, uint64(len(held))), held...))
			}
		}()
	}).Address().String()
}

// The proxy stands for a rendezvous that nothing forwards, so that only torch's store leads to the job.
func TestTheNoticeInTorchsStoreOutlivesTheScheduler(t *testing.T) {
	t.Parallel()
	var proxy *Proxy
	store := torchStore{address: serveTorchStore(t)}
	defer store.close()
	j := formTrio(t, config.Rendezvous{Address: "127.0.0.1:0"}, false, Patience, func(settings *config.Config) {
		proxy = NewProxy(t, settings.Rendezvous.Address, 0, 0)
		settings.Rendezvous.Address, settings.TorchStore = proxy.Address().String(), store.address
	})
	Check(t, store.put(t.Context(), j.first.notice([]string{loopback})))
	j.meet(func() { killVoter(j.first) })
	find := func() {
		t.Helper()
		seeker := NewSeeker(j.settings)
		defer seeker.Close()
		eventually(t, "a newcomer's session", func() bool {
			connection, err := seeker.Dial(t.Context())
			if err == nil {
				defer connection.Close()
			}
			return err == nil && connection.Job == j.first.gate.Job
		})
	}
	find()

	fresh := j.settings
	fresh.Rendezvous.Address, fresh.TorchStore = "127.0.0.1:0", ""
	second, err := Serve(fresh, config.Unset, silent)
	Check(t, err)
	defer killVoter(second)
	eventually(t, "an invitation", func() bool {
		return second.Invitation() != nil || store.put(t.Context(), second.notice([]string{loopback})) != nil
	})
	find()
}

// The proxy stands for a Service, which no voter can take over and which comes to lead to a new process.
func TestASchedulerThatBindsTheRendezvousAgainIsInvited(t *testing.T) {
	t.Parallel()
	var proxy *Proxy
	j := formTrio(t, config.Rendezvous{Address: "127.0.0.1:0"}, false, Patience, func(settings *config.Config) {
		at := &settings.Rendezvous
		proxy = NewProxy(t, at.Address, 0, 0)
		at.Address = proxy.Address().String()
	})
	j.meet(func() { killVoter(j.first) })
	fresh := j.settings
	fresh.Rendezvous.Address = "127.0.0.1:0"
	second, err := Serve(fresh, config.Unset, silent)
	Check(t, err)
	defer killVoter(second)
	early := dialAt(t, second.Rendezvous.Address, Patience)
	proxy.change(func() { proxy.target = second.Rendezvous.Address })
	expect(t, early.Channel, scheduler.Stale)
	expectSuccess(t, second)
	standby, err := StandBy(t.Context(), second.config, second.Invitation(), silent, unrecorded)
	Check(t, err)
	defer killVoter(standby)
	j.finish()
	expectSuccess(t, standby)
}

func TestASpareAddressLeadsToTheJob(t *testing.T) {
	t.Parallel()
	spare := listen(t, func(socket *transport.Socket) { _ = socket.Close() })
	_, port, _ := net.SplitHostPort(spare.Address().String())
	var proxy *Proxy
	j := formTrio(t, config.Rendezvous{Address: "127.0.0.1:0"}, false, Patience, func(settings *config.Config) {
		at := &settings.Rendezvous
		proxy = NewProxy(t, at.Address, 0, 0)
		// The port is reserved on one loopback address, and so is free on another.
		*at = config.Rendezvous{Address: proxy.Address().String(), Spares: ",127.0.0.2:" + port}
	})
	proxy.sever()
	j.meet(func() { killVoter(j.first) })
	j.expectCensus()
}

func TestALeaderThatWasCutOffChangesNothing(t *testing.T) {
	t.Parallel()
	var proxy *Proxy
	j := formTrio(t, config.Rendezvous{Address: "127.0.0.1:0"}, false, Patience, func(settings *config.Config) {
		at := &settings.Rendezvous
		proxy = NewProxy(t, at.Address, 0, 0)
		at.Address = proxy.Address().String()
	})
	// It hears nobody from now on. It decides that every rank is lost, while it still takes itself for the leader.
	j.meet(func() {
		proxy.sever()
		j.first.step(func() {
			for _, each := range j.ranks {
				j.first.voter.End(each.id, "the old leader says so")
			}
			j.first.voter.Drain()
			for _, to := range j.first.peers.outbound {
				to.stop()
			}
		})
	})
	proxy.reconnect()
	j.meet()
	j.finish()
}

func TestAMinorityStopsAndSaysWhy(t *testing.T) {
	t.Parallel()
	j := formTrio(t, config.Rendezvous{Address: "127.0.0.1:0"}, true, Patience, nil)
	victims := []*rank{j.ranks[j.leader()], j.ranks[1]}
	for _, victim := range victims {
		victim.voter().step(func() { victim.voter().closed = true }) // so that neither lives to see the other die
	}
	for _, victim := range victims {
		victim.voter().mutex.Lock()
		victim.voter().abandonSessions()
		victim.voter().mutex.Unlock()
		victim.kill()
	}
	if err := expectFailure(t, j.ranks[2].Channel, "2 of the 3 have ended"); !errors.Is(err, ErrNoMajority) {
		t.Errorf("got %v", err)
	}
}

func TestAMajorityThatLeavesInGoodOrderHandsOver(t *testing.T) {
	t.Parallel()
	j := formTrio(t, config.Rendezvous{Address: "127.0.0.1:0"}, true, Patience, nil)
	j.leader()
	left := make(chan struct{})
	go func() {
		defer close(left)
		_ = j.first.Close()
	}()
	j.ranks[1].Close()
	<-left
	j.ranks[0], j.ranks[1] = nil, nil
	j.meet()
	j.finish()
}

package control

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// bothEnds opens a session that no scheduler reads. Its far end acknowledges messages as they come.
func bothEnds(t *testing.T, seed uint64, mostBytes int64) (node, scheduler *Channel, proxy *Proxy) {
	settings := settingsAt("", Patience)
	gate := &handshake.Gate{Token: settings.Token, Job: handshake.NewJobID(), Timeout: Patience}
	scheduler = newChannel(settings, end{reconnect: func(context.Context, *Channel, bool) error { return nil }})
	t.Cleanup(scheduler.Close)
	listener := listen(t, func(socket *transport.Socket) {
		var hello frame
		if gate.AdmitWith(socket, func() (err error) { hello, err = readGreeting(socket); return err }) == nil {
			answer := scheduler.greeting(1)
			answer.body = card{}.in(greeting).body
			_ = answer.writeTo(socket)
			scheduler.attach(socket, hello.received)
		}
	})
	proxy = NewProxy(t, listener.Address().String(), seed, mostBytes)
	node = dialAt(t, proxy.Address().String(), Patience).Channel
	t.Cleanup(node.Close) // while the proxy still forwards
	return node, scheduler, proxy
}

func numbered(number int) scheduler.Message {
	return scheduler.Message{Kind: scheduler.Arrive, Node: number, Text: strings.Repeat("x", number*37%200)}
}

func receiveNumbered(channel *Channel, first, end int) error {
	for number := first; number < end; number++ {
		if got, err := channel.Receive(); err != nil || got.Node != number || got.Text != numbered(number).Text {
			return fmt.Errorf("in place of message %d came %+v, %w", number, got, err)
		}
	}
	return nil
}

func TestEveryMessageArrivesOnceAndInOrderAcrossCuts(t *testing.T) {
	const bursts, burst = 40, 10
	for seed := range uint64(6) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			node, scheduler, proxy := bothEnds(t, seed, 3000)
			var ends sync.WaitGroup
			for _, channel := range []*Channel{node, scheduler} {
				ends.Go(func() {
					for first := 0; first < bursts*burst; first += burst {
						for number := range burst {
							channel.Send(numbered(first + number))
						}
						if err := receiveNumbered(channel, first, first+burst); err != nil {
							t.Error(err)
							channel.Close()
							return
						}
					}
				})
			}
			if ends.Wait(); proxy.Cuts.Load() < 20 {
				t.Errorf("only %d cuts", proxy.Cuts.Load())
			}
		})
	}
}

func TestCloseDeliversTheLastMessagesAcrossCuts(t *testing.T) {
	for seed := range uint64(10) {
		closer, other, _ := bothEnds(t, seed, 5000)
		if seed%2 == 0 {
			closer, other = other, closer
		}
		for number := range 20 {
			closer.Send(numbered(number))
		}
		closer.Close()
		Check(t, receiveNumbered(other, 0, 20))
		_ = expectFailure(t, other, "closed the connection")
	}
}

func TestAcknowledgedMessagesAreForgotten(t *testing.T) {
	node, scheduler, _ := bothEnds(t, 0, 0)
	for number := range 1000 {
		node.Send(numbered(number))
	}
	Check(t, receiveNumbered(scheduler, 0, 1000))
	eventually(t, "an empty outbox", func() bool {
		node.mutex.Lock()
		defer node.mutex.Unlock()
		return node.outbox.bytes == 0
	})
}

func TestAChangedByteEndsTheSession(t *testing.T) {
	d := formDuo(t, Patience, true)
	d.proxy.change(func() { d.proxy.flips = true })
	d.victim.Send(numbered(1))
	d.expectLoss(t, "altered on its way")
	_ = expectFailure(t, d.victim, "altered on its way")
}

func TestAnOutageHeals(t *testing.T) {
	type outage struct{ hangUp, portAnswers bool }
	for name, outage := range map[string]outage{"silent": {}, "after a hang-up": {true, true}, "with no sign of life": {true, false}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := formDuo(t, Patience, outage.portAnswers)
			if d.proxy.sever(); outage.hangUp {
				d.proxy.drop()
			}
			time.AfterFunc(redialWait*3/2, d.proxy.reconnect)
			d.passBarrier(t)
		})
	}
}

func TestALongOutageIsALossThatBothEndsReport(t *testing.T) {
	t.Parallel()
	const peerTimeout = time.Second
	d := formDuo(t, peerTimeout, true)
	d.proxy.sever()
	began := time.Now()
	d.expectLoss(t, "GRADWIRE_PEER_TIMEOUT")
	_ = expectFailure(t, d.victim, "GRADWIRE_PEER_TIMEOUT")
	if took := time.Since(began); took < peerTimeout*3/4 || took > peerTimeout+2*time.Second {
		t.Errorf("it took %v", took)
	}
}

func TestAKilledNodeIsKnownByItsDataPort(t *testing.T) {
	d := formDuo(t, Patience, true)
	kill(d.victim)
	time.AfterFunc(20*time.Millisecond, d.dataPort.Close) // a dying process closes one socket at a time
	d.expectLoss(t, "its process ended")
}

func TestAFarewellNeedsNoWaitForARedial(t *testing.T) {
	d := formDuo(t, Patience, true)
	d.victim.Close()
	d.expectLoss(t, "closed the connection")
}

func TestALostSessionCannotResumeAndLearnsWhy(t *testing.T) {
	t.Parallel()
	d := formDuo(t, Patience, true)
	d.proxy.sever()
	d.proxy.drop()
	d.dataPort.Close()
	d.expectLoss(t, "its process ended")
	d.proxy.reconnect()
	if err := expectFailure(t, d.victim, "its process ended"); !errors.Is(err, ErrDropped) {
		t.Errorf("got %v", err)
	}
}

func TestARefusedRedialIsADeath(t *testing.T) {
	d := formDuo(t, 2*Patience, true)
	d.proxy.Close()
	d.proxy.drop()
	_ = expectFailure(t, d.victim, "its process ended")
}

func TestAnotherSchedulerAtTheAddressIsADeath(t *testing.T) {
	d, successor := formDuo(t, Patience, true), serve(t, Patience)
	d.proxy.change(func() { d.proxy.target = successor.Rendezvous.Address })
	d.proxy.drop()
	_ = expectFailure(t, d.victim, "another now listens")
}

func TestOnlyTheCallersOwnAddressIsProbed(t *testing.T) {
	for advertised, want := range map[string]string{"127.0.0.2:7": "127.0.0.2:7", ":7": "127.0.0.2:7", "127.0.0.1:7": "", "": ""} {
		if got := dataPortAt("127.0.0.2", advertised); got != want {
			t.Errorf("%q: got %q, want %q", advertised, got, want)
		}
	}
}

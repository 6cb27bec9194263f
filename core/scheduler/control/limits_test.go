package control

import (
	"errors"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

func TestAThousandSilentClientsHoldNothingUp(t *testing.T) {
	const clients = 1000
	d := formDuo(t, Patience, true)
	var evicted atomic.Int64
	for client := range clients {
		conn, err := transport.Dial(t.Context(), "tcp", d.service.Rendezvous.Address)
		Check(t, err)
		defer conn.Close()
		if client%4 == 0 { // these have the token, and send no greeting
			_, err = handshake.Dial(conn, d.service.config.Token, handshake.JobID{})
			Check(t, err)
		}
		go func() {
			_, _ = conn.Read(make([]byte, 1))
			evicted.Add(1)
			_ = conn.Close()
		}()
	}
	began := time.Now()
	eventually(t, "evictions", func() bool { return evicted.Load() >= int64(clients-handshake.MaxPending-d.service.gate.Nodes) })
	d.proxy.drop()
	d.passBarrier(t)
	if took := time.Since(began); took > handshakeTimeout/2 {
		t.Errorf("it took %v, as if the clients had to time out first", took)
	}
}

func TestVisitorsMakeWayAndMembersDoNot(t *testing.T) {
	d := formDuo(t, Patience, true)
	refused := dialAt(t, d.service.Rendezvous.Address, Patience)
	refused.Send(application(0, scheduler.Contact{}))
	expect(t, refused.Channel, scheduler.Refused)
	idle := dialAt(t, d.service.Rendezvous.Address, Patience)
	for range MaxVisitors + d.service.config.NumWorkers {
		dialAt(t, d.service.Rendezvous.Address, Patience)
	}
	for _, visitor := range []*Connection{refused, idle} {
		if err := expectFailure(t, visitor.Channel, "it had not joined"); !errors.Is(err, ErrDropped) {
			t.Errorf("got %v", err)
		}
	}
	d.passBarrier(t)
}

func TestAVisitorsLargeMessageIsRefusedByItsHeader(t *testing.T) {
	visitor := dialAt(t, serve(t, Patience).Rendezvous.Address, Patience)
	header := frame{kind: dataFrame, body: make([]byte, MaxVisitorBytes+1)}.appendTo(nil)[:headerBytes]
	_, err := visitor.line.conn.Write(header)
	Check(t, err)
	_ = expectFailure(t, visitor.Channel, "over the limit")
}

func TestAPeerThatDoesNotReadIsDropped(t *testing.T) {
	near, far := net.Pipe()
	channel := newChannel(settingsAt("", 2*Patience), end{})
	channel.attach(near, 0)
	defer channel.Close()
	defer far.Close()
	message := scheduler.Message{Text: strings.Repeat("x", 1<<20)}
	for range MaxQueuedBytes>>20 + 2 {
		channel.Send(message)
	}
	_ = expectFailure(t, channel, "unread")
	if channel.outbox.bytes > MaxQueuedBytes {
		t.Errorf("it holds %d bytes", channel.outbox.bytes)
	}
}

func TestUnreadMessagesAreBounded(t *testing.T) {
	node, far, _ := bothEnds(t, 0, 0)
	far.maxIncomingBytes.Store(MaxVisitorBytes)
	defer far.Close()
	for range MaxVisitorBytes >> 10 {
		node.Send(scheduler.Message{Text: strings.Repeat("x", 1<<10)})
	}
	eventually(t, "the inbox to fill", func() bool {
		far.mutex.Lock()
		defer far.mutex.Unlock()
		return far.failure != nil && far.inbox.bytes <= MaxVisitorBytes
	})
	_ = expectFailure(t, far, "yet to be read")
}

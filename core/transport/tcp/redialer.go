package tcp

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/seal"
)

const (
	// The kernel probes an idle connection every second, so a sound one is never silent for this long.
	suspectAfter = 1500 * time.Millisecond
	// The last sign of life may be older than the outage, which should have all of the timeout in which to end.
	timeoutSlack = 500 * time.Millisecond
	// The end that follows gives the other this long to notice a drop by itself.
	knockAfter = 50 * time.Millisecond
)

// connection is a socket, and its number among its subflow's. The end that leads numbers them, in rising order.
type connection struct {
	socket  int // or -1
	number  uint32
	secrets *seal.Secrets // nil unless it is sealed
}

func (c connection) close() {
	if c.socket >= 0 {
		forkguard.Close(c.socket)
	}
}

func detach(socket *transport.Socket, number uint32, options Options) (connection, error) {
	var secrets *seal.Secrets
	if options.Sealed {
		exported, err := socket.Export("tcp")
		if err != nil {
			_ = socket.Close()
			return connection{socket: -1}, err
		}
		secrets = &exported
	}
	descriptor, err := socket.Detach()
	if err == nil {
		_ = unix.SetsockoptInt(descriptor, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
		for option, value := range map[int]int{unix.TCP_KEEPIDLE: 1, unix.TCP_KEEPINTVL: 1, unix.TCP_KEEPCNT: 127} {
			_ = unix.SetsockoptInt(descriptor, unix.IPPROTO_TCP, option, value)
		}
	}
	if err == nil && options.WithinHost {
		// Loopback has no congestion, and a default such as BBR would pace it with timers. Every kernel allows Reno.
		_ = unix.SetsockoptString(descriptor, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno")
	}
	return connection{descriptor, number, secrets}, err
}

// redialer watches one subflow from a goroutine of its own, and finds it a new connection when the last is dead or silent.
// TCP alone would not do: after an outage, its next retransmission may be as far off as the outage was long.
type redialer struct {
	options Options
	index   int
	ctx     context.Context
	stop    func()
	changed chan struct{}
	dialed  uint32 // the number of the last attempt
	alert   func() // has the loop call collect

	mutex   sync.Mutex
	latest  connection
	fresh   bool // the subflow has not taken latest yet
	dead    bool // latest has dropped
	heard   time.Time
	failure error
	closed  bool
}

func newRedialer(options Options, index int, first connection, alert func()) *redialer {
	r := &redialer{
		options: options, index: index, alert: alert, changed: make(chan struct{}, 1),
		latest: first, dead: first.socket < 0, heard: time.Now(),
	}
	r.ctx, r.stop = context.WithCancel(context.Background())
	return r
}

func (r *redialer) run() {
	for r.ctx.Err() == nil {
		if heard, sound := r.examine(); sound {
			r.pause(suspectAfter - time.Since(heard))
		} else if err := r.reconnect(heard); err != nil {
			r.fail(err)
		}
	}
}

func (r *redialer) pause(duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-r.changed:
	case <-r.ctx.Done():
	}
}

// examine returns when the peer's host was last heard from, and whether the connection can stay.
func (r *redialer) examine() (heard time.Time, sound bool) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.closed || r.latest.socket < 0 {
		return r.heard, false
	}
	var silence time.Duration
	if info, err := unix.GetsockoptTCPInfo(r.latest.socket, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
		r.dead = r.dead || info.State == unix.BPF_TCP_CLOSE || info.State == unix.BPF_TCP_CLOSE_WAIT
		// A peer that does not read is probed ever more rarely. Its host is there if it answered the last probe.
		if full := info.Snd_wnd == 0 && info.Notsent_bytes > 0 && info.Unacked == 0; !full || info.Probes > 0 || r.dead {
			silence = time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond
		}
	}
	if at := time.Now().Add(-silence); at.After(r.heard) {
		r.heard = at
	}
	return r.heard, !r.dead && time.Since(r.heard) < suspectAfter
}

// reconnect returns nil once the subflow has a sound connection, which may be the old one.
func (r *redialer) reconnect(heard time.Time) error {
	ctx, cancel := context.WithTimeout(r.ctx, max(r.options.PeerTimeout-time.Since(heard), 0)+timeoutSlack)
	defer cancel()
	suspect := r.number()
	over := func() bool {
		_, sound := r.examine()
		return sound || r.number() != suspect
	}
	for delay := time.Millisecond; ctx.Err() == nil; delay = transport.NextDelay(delay) {
		if !r.options.Leads {
			r.pause(max(delay, knockAfter))
		}
		if over() {
			return nil
		}
		if err := r.dial(ctx, suspect); errors.Is(err, transport.ErrClosed) {
			return err
		} else if err != nil && r.options.Leads {
			r.pause(delay)
		}
	}
	if over() {
		return nil
	}
	return fmt.Errorf("it could not be reached for %v (GRADWIRE_PEER_TIMEOUT)", r.options.PeerTimeout)
}

// dial makes a new connection if this end leads. If not, it knocks: it tells the other end which one is bad.
func (r *redialer) dial(ctx context.Context, suspect uint32) error {
	number := suspect
	if r.options.Leads {
		r.dialed++
		number = r.dialed
	}
	socket, err := r.options.Redial(ctx, r.index, number)
	switch {
	case err != nil:
		return err
	case r.options.Leads:
		return r.offer(socket, number)
	default:
		return socket.Close()
	}
}

func (r *redialer) number() uint32 {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	return r.latest.number
}

// offer takes ownership of socket, and makes it the subflow's next, unless a later one has overtaken it.
func (r *redialer) offer(socket *transport.Socket, number uint32) error {
	offered, err := detach(socket, number, r.options)
	if err != nil {
		return err
	}
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.closed || r.failure != nil || number <= r.latest.number {
		offered.close()
		return nil
	}
	if r.latest.socket >= 0 {
		r.options.Reconnected()
	}
	if r.fresh {
		r.latest.close()
	}
	r.latest = offered
	r.fresh = true
	r.dead = false
	r.heard = time.Now()
	r.alert()
	r.wake()
	return nil
}

func (r *redialer) reportDrop(number uint32) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if number == r.latest.number && !r.dead {
		r.dead = true
		r.wake()
	}
}

func (r *redialer) wake() {
	select {
	case r.changed <- struct{}{}:
	default:
	}
}

func (r *redialer) fail(cause error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	if r.ctx.Err() == nil {
		r.failure = cause
		r.alert()
		r.stop()
	}
}

// collect gives the subflow its next connection, if there is one, or the reason why there will be no more.
func (r *redialer) collect() (next connection, fresh bool, failure error) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	fresh, r.fresh = r.fresh, false
	return r.latest, fresh, r.failure
}

func (r *redialer) open() bool { return r.ctx.Err() == nil }

// close does not wait for the goroutine, which touches no descriptor of the link from then on.
func (r *redialer) close() {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	r.stop()
	r.closed = true
	if r.fresh {
		r.latest.close()
		r.fresh = false
	}
}

package tcp

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/transport"
)

const (
	// The kernel probes an idle connection every second, so a sound one is never silent for this long.
	suspectAfter = 1500 * time.Millisecond
	// The last sign of life may be older than the outage, which should have all of the timeout in which to end.
	timeoutSlack = 500 * time.Millisecond
	// The end that follows gives the other this long to notice a drop by itself.
	knockAfter = 50 * time.Millisecond
)

// connection is a socket, and its number among its lane's. The end that leads numbers them, in rising order.
type connection struct {
	socket int // or -1
	number uint32
}

func (c connection) close() {
	if c.socket >= 0 {
		forkguard.Close(c.socket)
	}
}

func detach(socket *transport.Socket, number uint32) (connection, error) {
	descriptor, err := socket.Detach()
	if err == nil {
		_ = unix.SetsockoptInt(descriptor, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1)
		for option, value := range map[int]int{unix.TCP_KEEPIDLE: 1, unix.TCP_KEEPINTVL: 1, unix.TCP_KEEPCNT: 127} {
			_ = unix.SetsockoptInt(descriptor, unix.IPPROTO_TCP, option, value)
		}
	}
	return connection{descriptor, number}, err
}

// keeper watches one lane from a goroutine of its own, and finds it a new connection when the last is dead or silent.
// TCP alone would not do: after an outage, its next retransmission may be as far off as the outage was long.
type keeper struct {
	options Options
	index   int
	ctx     context.Context
	stop    func()
	changed chan struct{}
	dialed  uint32 // the number of the last attempt
	alert   func() // has the engine call collect

	mutex   sync.Mutex
	latest  connection
	fresh   bool // the lane has not taken latest yet
	dead    bool // latest is
	heard   time.Time
	failure error
	closed  bool
}

func newKeeper(options Options, index int, first connection, alert func()) *keeper {
	k := &keeper{
		options: options, index: index, alert: alert, changed: make(chan struct{}, 1),
		latest: first, dead: first.socket < 0, heard: time.Now(),
	}
	k.ctx, k.stop = context.WithCancel(context.Background())
	return k
}

func (k *keeper) run() {
	for k.ctx.Err() == nil {
		if heard, sound := k.examine(); sound {
			k.pause(suspectAfter - time.Since(heard))
		} else if err := k.mend(heard); err != nil {
			k.fail(err)
		}
	}
}

func (k *keeper) pause(duration time.Duration) {
	select {
	case <-time.After(duration):
	case <-k.changed:
	case <-k.ctx.Done():
	}
}

// examine returns when the peer's host was last heard from, and whether the connection can stay.
func (k *keeper) examine() (heard time.Time, sound bool) {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	if k.closed || k.latest.socket < 0 {
		return k.heard, false
	}
	var silence time.Duration
	if info, err := unix.GetsockoptTCPInfo(k.latest.socket, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
		k.dead = k.dead || info.State == unix.BPF_TCP_CLOSE || info.State == unix.BPF_TCP_CLOSE_WAIT
		// A peer that does not read is probed ever more rarely. Its host is there if it answered the last probe.
		if full := info.Snd_wnd == 0 && info.Notsent_bytes > 0 && info.Unacked == 0; !full || info.Probes > 0 || k.dead {
			silence = time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond
		}
	}
	if at := time.Now().Add(-silence); at.After(k.heard) {
		k.heard = at
	}
	return k.heard, !k.dead && time.Since(k.heard) < suspectAfter
}

// mend returns nil once the lane has a sound connection, which may be the old one.
func (k *keeper) mend(heard time.Time) error {
	ctx, cancel := context.WithTimeout(k.ctx, max(k.options.PeerTimeout-time.Since(heard), 0)+timeoutSlack)
	defer cancel()
	suspect := k.number()
	over := func() bool {
		_, sound := k.examine()
		return sound || k.number() != suspect
	}
	for delay := time.Millisecond; ctx.Err() == nil; delay = transport.NextDelay(delay) {
		if !k.options.Leads {
			k.pause(max(delay, knockAfter))
		}
		if over() {
			return nil
		}
		if err := k.dial(ctx, suspect); errors.Is(err, transport.ErrClosed) {
			return err
		} else if err != nil && k.options.Leads {
			k.pause(delay)
		}
	}
	if over() {
		return nil
	}
	return fmt.Errorf("it could not be reached for %v (GRADWIRE_PEER_TIMEOUT)", k.options.PeerTimeout)
}

// dial makes a new connection if this end leads. If not, it knocks: it tells the other end which one is bad.
func (k *keeper) dial(ctx context.Context, suspect uint32) error {
	number := suspect
	if k.options.Leads {
		k.dialed++
		number = k.dialed
	}
	socket, err := k.options.Redial(ctx, k.index, number)
	switch {
	case err != nil:
		return err
	case k.options.Leads:
		return k.offer(socket, number)
	default:
		return socket.Close()
	}
}

func (k *keeper) number() uint32 {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	return k.latest.number
}

// offer takes ownership of socket, and makes it the lane's next, unless a later one has overtaken it.
func (k *keeper) offer(socket *transport.Socket, number uint32) error {
	offered, err := detach(socket, number)
	if err != nil {
		return err
	}
	k.mutex.Lock()
	defer k.mutex.Unlock()
	if k.closed || k.failure != nil || number <= k.latest.number {
		offered.close()
		return nil
	}
	if k.latest.socket >= 0 {
		k.options.Reconnected()
	}
	if k.fresh {
		k.latest.close()
	}
	k.latest, k.fresh, k.dead, k.heard = offered, true, false, time.Now()
	k.alert()
	k.wake()
	return nil
}

func (k *keeper) reportDrop(number uint32) {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	if number == k.latest.number && !k.dead {
		k.dead = true
		k.wake()
	}
}

func (k *keeper) wake() {
	select {
	case k.changed <- struct{}{}:
	default:
	}
}

func (k *keeper) fail(cause error) {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	if k.ctx.Err() == nil {
		k.failure = cause
		k.alert()
		k.stop()
	}
}

// collect gives the lane its next connection, if there is one, or the reason why there will be no more.
func (k *keeper) collect() (next connection, fresh bool, failure error) {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	fresh, k.fresh = k.fresh, false
	return k.latest, fresh, k.failure
}

func (k *keeper) open() bool { return k.ctx.Err() == nil }

// close does not wait for the goroutine, which touches no descriptor of the link from then on.
func (k *keeper) close() {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	k.stop()
	if k.closed = true; k.fresh {
		k.latest.close()
		k.fresh = false
	}
}

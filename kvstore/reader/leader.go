package reader

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/kvstore/relay"
	"github.com/gradwire/gradwire/kvstore/versions"
)

// Several Gives are outstanding, and their sizes keep to what gateway.Client.Send allows.
const mostGives, mostGivePieces = 6, 128

// leader is an earlier reader that this one follows.
type leader struct {
	*relaying
	client  *gateway.Client
	offerID uint64
	// entry is the block at which it told this reader to begin.
	entry int
	ctx   context.Context
	leave context.CancelFunc

	mutex sync.Mutex
	// asked is a copy of the leader's queue. Its elements are never overwritten.
	asked []*want
	// answered counts the bytes of the pieces that it has given, or said that it lacks.
	answered int
	// excusedAt is when it last said that it was waiting for a leader that waits too.
	excusedAt time.Time
}

// follow gets pieces until the transfer ends or the leader is of no more use, and gives the wants that are left.
func (l *leader) follow(waiting []*want) []*want {
	defer l.leave()
	l.transfer.tasks.start(l.judge)
	// Replies that come together may not have waited, so one that did counts for the next few too.
	sinceWait := 0
	for outstanding := 0; l.ctx.Err() == nil; outstanding-- {
		waiting = l.wants.drain(l.ctx, waiting, outstanding+len(waiting)+len(l.asked) == 0)
		for ; outstanding < mostGives && len(waiting)+len(l.asked) > 0; outstanding++ {
			more := waiting[:min(len(waiting), mostGivePieces)]
			waiting = waiting[len(more):]
			l.mutex.Lock()
			l.asked = append(l.asked, more...)
			l.mutex.Unlock()
			_ = l.client.Send(relay.Give{Offer: l.offerID, More: names(more)}, nil) // Receive then fails too.
		}
		waited, err := l.receive()
		if err != nil {
			break
		}
		sinceWait++
		if waited {
			sinceWait = 0
		}
		l.offer.SetStarved(sinceWait < mostGives)
	}
	return slices.DeleteFunc(slices.Concat(l.asked, waiting), func(w *want) bool { return w.arrived.Load() })
}

func (l *leader) receive() (waited bool, err error) {
	var given relay.Given
	data, err := l.client.Receive(&given, nil)
	if err != nil {
		return false, err
	}
	if len(given.Had) > len(l.asked) {
		return false, errBadReply
	}
	var lacking []*want
	answered, expected := 0, 0
	for i, w := range l.asked[:len(given.Had)] {
		answered += w.Bytes
		if given.Had[i] {
			expected += w.Bytes
		} else {
			lacking = append(lacking, w)
		}
	}
	if expected != len(data) {
		return false, errBadReply
	}
	l.transfer.askServers(lacking, nil)
	for i, w := range l.asked[:len(given.Had)] {
		if given.Had[i] {
			l.transfer.deliver(arrival{want: w, data: data[:w.Bytes], from: l})
			data = data[w.Bytes:]
		}
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.asked = l.asked[len(given.Had):]
	l.answered += answered
	if given.Waited && given.Starved {
		l.excusedAt = time.Now()
	}
	return given.Waited, nil
}

// Only a trial shows whether a leader is slow, or the servers' link is full, in which case they would be no faster.
//
// A trial costs the servers some pieces, so it is mostly left to the readers next to the bottleneck. Time in which a leader
// is excused counts for less, and each trial that it passes puts the next further off.
const (
	excusedDiscount = 8
	latestTrial     = 8 // times the first
	// betterBy is how much faster the servers must be.
	betterBy = 2
)

// judge leaves the leader once the servers prove much faster.
func (l *leader) judge() error {
	first := l.reader.timing.firstTrial
	ticker := time.NewTicker(relay.Heartbeat / 2)
	defer ticker.Stop()
	for patience := first; ; patience = min(4*patience, latestTrial*first) {
		var busy time.Duration
		_, before, _ := l.progress()
		for blamed := time.Duration(0); blamed < patience; {
			select {
			case <-l.ctx.Done():
				return nil
			case <-ticker.C:
			}
			switch asked, _, excused := l.progress(); {
			case len(asked) == 0:
				continue
			case excused:
				blamed += relay.Heartbeat / 2 / excusedDiscount
			default:
				blamed += relay.Heartbeat / 2
			}
			busy += relay.Heartbeat / 2
		}
		_, after, _ := l.progress()
		// One block may slip through a full link by luck, so a larger trial confirms it.
		if rate := float64(after-before) / busy.Seconds(); l.losesTrial(versions.BlockBytes, rate) && l.losesTrial(4*versions.BlockBytes, rate) {
			l.leave()
		}
	}
}

func (l *leader) progress() (asked []*want, answered int, excused bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.asked, l.answered, time.Since(l.excusedAt) < 2*relay.Heartbeat
}

// losesTrial asks the servers too for the next pieces. It compares their rate with the leader's, before and meanwhile.
func (l *leader) losesTrial(size int, rate float64) bool {
	version := l.transfer.version
	asked, _, _ := l.progress()
	var tried []*want
	bytes := 0
	for _, w := range asked {
		if bytes < size && !w.arrived.Load() {
			tried = append(tried, w)
			bytes += w.Bytes
			_, _ = version.data.to(version.attempt, version.routeOf(w.change.block).Address) // Connecting is not timed.
		}
	}
	_, before, _ := l.progress()
	began, taken := time.Now(), make(chan struct{}, len(tried))
	l.transfer.askServers(tried, taken)
	for range tried {
		select {
		case <-taken:
		case <-l.ctx.Done():
			return false
		}
	}
	_, after, _ := l.progress()
	// With nothing to try, the servers have already sent all that the leader owes.
	return len(tried) == 0 && len(asked) > 0 || float64(bytes) > betterBy*max(rate*time.Since(began).Seconds(), float64(after-before))
}

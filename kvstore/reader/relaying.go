package reader

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay"
	"github.com/gradwire/gradwire/kvstore/relay/tracker"
	"github.com/gradwire/gradwire/kvstore/versions"
)

const (
	// leastRelayed is the size of the smallest version that is worth another connection.
	leastRelayed = 1 << 20
	// mostLeaders bounds the readers that one attempt tries, and so the time that it can lose to them.
	mostLeaders = 3
)

// relayTiming is how long a follower bears with a leader.
type relayTiming struct {
	// silence is how long one may take to connect, or send nothing.
	silence time.Duration
	// firstTrial is how long one may be the bottleneck before the servers are tried beside it.
	firstTrial time.Duration
}

var usualTiming = relayTiming{silence: 10 * relay.Heartbeat, firstTrial: 4 * relay.Heartbeat}

// relaying is a transfer's part in the relay: what it offers to later readers, and what it asks of an earlier one.
type relaying struct {
	transfer *transfer
	reader   *Reader
	offer    *relay.Offer
	// wants have been asked of nobody yet.
	wants   *queue[*want]
	leaders int
}

// runRelayed is run, with the pieces passing between the readers that fetch the version now.
func (t *transfer) runRelayed() error {
	if t.version.Bytes < leastRelayed {
		return t.run()
	}
	attempt := t.version.attempt
	client, err := t.version.directory()
	if err != nil {
		return err
	}
	local, _ := netip.ParseAddrPort(client.Socket().LocalAddr().String())
	offer, own := attempt.reader.host.Begin(local.Addr().Unmap(), attempt.Routes.Job, t.into.blocks())
	succeeded := false
	defer func() { attempt.reader.host.End(offer, succeeded) }()
	t.relaying = &relaying{transfer: t, reader: attempt.reader, offer: offer, wants: newQueue[*want]()}
	if err := t.runFrom(func() (int, error) { return t.relaying.begin(own) }); err != nil {
		return err
	}
	succeeded = true
	if _, err := t.relaying.askTracker(tracker.Finish{HasAll: offer.HasAll()}); err != nil {
		client.Close() // That ends its entry too.
	}
	return nil
}

// askTracker takes a refusal as advice to use the servers, since a host need not have a tracker.
func (r *relaying) askTracker(request any) (lead tracker.Lead, err error) {
	if err = r.transfer.version.askDirectory(request, &lead); isFinal(err) {
		return tracker.Lead{}, nil
	}
	return lead, err
}

// begin finds a leader, and gives the block to start at. A reader that comes late starts near where its leader is, and gets
// the earlier blocks last, so that a small cache is enough for a version of any size.
func (r *relaying) begin(own tracker.Lead) (int, error) {
	t := r.transfer
	request, err := r.describeWants()
	if err != nil {
		return 0, err
	}
	request.Own = own
	first, err := r.findLeader(request)
	if err != nil {
		return 0, err
	}
	start := 0
	if first != nil {
		start = first.entry % t.into.blocks()
	}
	r.offer.Start(start)
	t.tasks.start(func() error { return r.followAll(first) })
	return start, nil
}

func (r *relaying) describeWants() (tracker.Join, error) {
	t := r.transfer
	blocks := make([]int, min(tracker.Samples, t.into.blocks()))
	for i := range blocks {
		blocks[i] = i * t.into.blocks() / len(blocks)
	}
	request := tracker.Join{Version: t.version.ID}
	recipes, err := t.plan(blocks)
	for i, recipe := range recipes {
		for _, piece := range recipe.Pieces {
			for _, each := range piece.Digest[:8] {
				request.Sample[i] = request.Sample[i]*257 + uint64(each)
			}
			request.Bytes += int64(piece.Bytes) * int64(t.into.blocks()) / int64(len(blocks))
		}
	}
	return request, err
}

// findLeader gives nil if the pieces should come from the servers.
func (r *relaying) findLeader(request any) (*leader, error) {
	r.offer.SetStarved(true) // Its own followers should not blame it for the search.
	for ; ; request = (tracker.Rejoin{}) {
		lead, err := r.askTracker(request)
		r.leaders++
		if err != nil || !lead.Address.IsValid() || r.leaders > mostLeaders || r.transfer.active.Err() != nil {
			r.offer.SetStarved(false)
			return nil, err
		}
		if found, err := r.connect(lead); err == nil {
			return found, nil
		}
	}
}

func (r *relaying) connect(lead tracker.Lead) (*leader, error) {
	t := r.transfer
	to := gateway.Target{Address: lead.Address.String(), Host: handshake.ReaderHost, Job: t.version.attempt.Routes.Job}
	client, err := r.reader.peers.Dial(t.active, to, r.reader.timing.silence)
	if err != nil {
		return nil, err
	}
	l := &leader{relaying: r, client: client, offerID: lead.Offer}
	l.ctx, l.leave = context.WithCancel(t.active)
	context.AfterFunc(l.ctx, client.Close)
	// The leader may be looking for a leader of its own. If that takes long, any start will do.
	entry := relay.Entry{Block: -1}
	for began := time.Now(); err == nil && entry.Block < 0 && time.Since(began) < 2*r.reader.timing.silence; {
		err = l.bounded(func() error {
			_, err := client.Call(relay.Follow{Offer: lead.Offer}, nil, &entry, nil)
			return err
		})
	}
	if err != nil {
		l.leave()
		return nil, err
	}
	l.entry = max(entry.Block, 0)
	r.reader.links.note(toReader, to.Address, client)
	return l, nil
}

// bounded leaves the leader if call takes longer than its silence may, even though bytes trickle in.
func (l *leader) bounded(call func() error) error {
	defer time.AfterFunc(l.reader.timing.silence, l.leave).Stop()
	return call()
}

// followAll finds a source for every want: one leader after another, and then the servers.
func (r *relaying) followAll(current *leader) (err error) {
	t := r.transfer
	var waiting []*want
	for current != nil {
		waiting = current.follow(waiting)
		if t.active.Err() != nil {
			return nil
		}
		if current, err = r.findLeader(tracker.Rejoin{}); err != nil {
			return err
		}
	}
	for t.active.Err() == nil {
		t.askServers(waiting, nil)
		waiting = r.wants.drain(t.active, nil, true)
	}
	return nil
}

var errBadReply = errors.New("a reader's reply does not fit what was asked")

// verify checks a piece from a leader. If it is wrong, the leader is left and a server is asked.
func (l *leader) verify(w *want, data []byte) bool {
	if versions.DigestOf(data) == w.Digest {
		return true
	}
	l.leave()
	l.transfer.askServers([]*want{w}, nil)
	return false
}

func names(wants []*want) (named []reads.Wanted) {
	for _, w := range wants {
		named = append(named, w.name())
	}
	return named
}

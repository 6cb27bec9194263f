package reader

import (
	"bytes"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/gateway"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/core/transport/handshake"
	"github.com/gradwire/gradwire/kvstore/reads"
	"github.com/gradwire/gradwire/kvstore/relay"
	"github.com/gradwire/gradwire/kvstore/relay/tracker"
	"github.com/gradwire/gradwire/kvstore/versions"
)

func TestReadersShareOneCopy(t *testing.T) {
	const count, size = 6, 24 * block
	p := newPublisher(t)
	want := model(1, size-1000, 1000)
	var readers []*Reader
	var owns [][]versions.Array
	for i := range count {
		readers, owns = append(readers, p.connect("GRADWIRE_ENCRYPTION", []string{"auto", "always"}[i%2])), append(owns, blank(want))
	}
	for round, most := range []int{size * 11 / 10, size * 4 / 100} {
		want = stepped(want, uint64(round))
		p.publish(want...)
		sent := p.sends(func() {
			var fetchers sync.WaitGroup
			for i, r := range readers {
				fetchers.Go(func() { fetches(t, r, owns[i], int64(round+1), want) })
			}
			fetchers.Wait()
		})
		if sent > most {
			t.Errorf("in round %d, the servers sent %d bytes for a version of %d", round, sent, size)
		}
	}
	var relayed, fromReaders uint64
	for i, r := range readers {
		stats := r.Stats()
		relayed, fromReaders = relayed+stats.BytesRelayed, fromReaders+stats.BytesFromReaders
		if !slices.Contains(stats.Links, Link{"server", p.address, i%2 == 1}) || stats.BytesReceived < size || stats.BytesSent < stats.BytesRelayed {
			t.Errorf("reader %d has %+v", i, stats)
		}
	}
	if relayed < (count-1)*size || fromReaders < relayed || fromReaders > relayed*11/10 {
		t.Errorf("they relayed %d bytes, and got %d from each other", relayed, fromReaders)
	}
}

func TestALeaderGivesNothingFromItsCallersArrays(t *testing.T) {
	p := newPublisher(t)
	want := model(1, 8*block)
	p.publish(want...)
	first, second, own := p.connect(), p.connect(), blank(want)
	fetches(t, first, own, 1, want)
	clear(own[0].Data)
	fetches(t, second, blank(want), 1, want)
	stats := second.Stats()
	at := slices.IndexFunc(stats.Links, func(link Link) bool { return link.Peer == "reader" })
	if stats.BytesFromServers > block || at < 0 || netip.MustParseAddrPort(stats.Links[at].Address).Addr().String() != "127.0.0.1" {
		t.Errorf("the second reader has %+v", stats)
	}
}

func TestReadersMayCloseAsSoonAsTheyHaveFetched(t *testing.T) {
	p := newPublisher(t)
	want := model(1, 16*block)
	p.publish(want...)
	var fetchers sync.WaitGroup
	for range 6 {
		r := p.connect()
		fetchers.Go(func() {
			defer r.Close()
			fetches(t, r, blank(want), 1, want)
		})
	}
	fetchers.Wait()
}

// sendTo has the tracker name one leader, however often a reader complains. It counts the complaints.
func (p *publisher) sendTo(address string) *atomic.Int32 {
	lead, complaints := gateway.Reply{Fields: tracker.Lead{Address: netip.MustParseAddrPort(address)}}, new(atomic.Int32)
	gateway.Handle(p.Gateway, func(*gateway.Session, *tracker.Join, []byte) (gateway.Reply, error) { return lead, nil })
	gateway.Handle(p.Gateway, func(*gateway.Session, *tracker.Rejoin, []byte) (gateway.Reply, error) {
		complaints.Add(1)
		return lead, nil
	})
	return complaints
}

type askedOfFake struct{ pieces []reads.Wanted }

func (*askedOfFake) Close() {}

// fakeLeader gives one piece in each reply, which alter may change.
func (p *publisher) fakeLeader(alter func(*gateway.Session, *relay.Given, *[]byte) error) string {
	token, _ := handshake.ReaderToken(jobsToken)
	g, address := listen(p.t, token, new(atomic.Int64))
	gateway.Handle(g, func(*gateway.Session, *relay.Follow, []byte) (gateway.Reply, error) {
		return gateway.Reply{Fields: relay.Entry{Block: 1_000_003}}, nil
	})
	gateway.Handle(g, func(session *gateway.Session, request *relay.Give, _ []byte) (gateway.Reply, error) {
		queue := gateway.StateOf[askedOfFake](session)
		queue.pieces = append(queue.pieces, request.More...)
		var given relay.Given
		var data []byte
		var err error
		if len(queue.pieces) > 0 {
			p.locked(func() { given.Had, data = []bool{true}, bytes.Clone(p.pieces[queue.pieces[0].Digest]) })
			err = alter(session, &given, &data)
			queue.pieces = queue.pieces[min(len(given.Had), len(queue.pieces)):]
		}
		return gateway.Reply{Fields: given, Data: [][]byte{data}}, err
	})
	return address
}

func pause(session *gateway.Session, wait time.Duration) error {
	select {
	case <-time.After(wait):
	case <-session.Context.Done():
	}
	return nil
}

func TestALeaderOfNoUseIsLeft(t *testing.T) {
	patient, impatient := relayTiming{ample, ample}, relayTiming{silence: 50 * time.Millisecond, firstTrial: ample}
	trying := relayTiming{silence: ample, firstTrial: time.Millisecond}
	type session = *gateway.Session
	for name, test := range map[string]struct {
		timing relayTiming
		alter  func(session, *relay.Given, *[]byte) error
	}{
		"wrong":   {patient, func(_ session, _ *relay.Given, data *[]byte) error { (*data)[9]++; return nil }},
		"short":   {patient, func(_ session, _ *relay.Given, data *[]byte) error { *data = (*data)[1:]; return nil }},
		"surplus": {patient, func(_ session, given *relay.Given, _ *[]byte) error { given.Had = make([]bool, 999); return nil }},
		"killed":  {patient, func(s session, _ *relay.Given, _ *[]byte) error { return s.Socket().Close() }},
		"failing": {patient, func(session, *relay.Given, *[]byte) error { return status.Errorf(status.PeerLost, "it is over") }},
		"frozen":  {impatient, func(s session, _ *relay.Given, _ *[]byte) error { return pause(s, ample) }},
		"slow":    {trying, func(s session, _ *relay.Given, _ *[]byte) error { return pause(s, 2*time.Second) }},
		"forever excused": {trying, func(s session, given *relay.Given, data *[]byte) error {
			*given, *data = relay.Given{Waited: true, Starved: true}, nil
			return pause(s, time.Millisecond)
		}},
		"unreachable": {timing: impatient},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPublisher(t)
			want := model(1, 24*block)
			p.publish(want...)
			mute, err := transport.Listen("tcp", "127.0.0.1:0")
			succeeds(t, err)
			defer mute.Close()
			address := mute.Address().String()
			if test.alter != nil {
				address = p.fakeLeader(test.alter)
			}
			complaints, r := p.sendTo(address), p.connect()
			r.timing = test.timing
			began := time.Now()
			fetches(t, r, blank(want), 1, want)
			// Staying with the slow one would take 48 s, and the reader's own timeout is as long as ample.
			if count := complaints.Load(); count < 1 && name != "wrong" || count > mostLeaders || time.Since(began) > ample/3 {
				t.Errorf("it complained %d times in %v", count, time.Since(began))
			}
		})
	}
}

func TestALeaderIsKeptIfTheServersAreNoFaster(t *testing.T) {
	p := newPublisher(t)
	want := model(1, 24*block)
	p.publish(want...)
	var trials atomic.Int32
	var given atomic.Int32
	complaints := p.sendTo(p.fakeLeader(func(session *gateway.Session, _ *relay.Given, _ *[]byte) error {
		if given.Add(1) == 2 {
			await(t, "the servers are tried", func() bool { return trials.Load() > 0 })
		}
		return pause(session, 2*time.Millisecond)
	}))
	r := p.connect()
	r.timing.firstTrial = time.Millisecond
	p.onTake(func(*gateway.Session, *reads.Take) error {
		trials.Add(1)
		then := r.Stats().BytesFromReaders
		await(t, "the leader gives more", func() bool { return r.Stats().BytesFromReaders > min(then+4*block, 24*block) })
		return nil
	})
	fetches(t, r, blank(want), 1, want)
	if complaints.Load() > 0 {
		t.Error("it left a leader that gave four blocks while a server gave one")
	}
}

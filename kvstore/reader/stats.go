package reader

import (
	"cmp"
	"maps"
	"slices"
	"sync"

	"github.com/gradwire/gradwire/core/gateway"
)

// Stats are a reader's counters. They count whole messages, apart from BytesRelayed.
type Stats struct {
	BytesSent     uint64 `json:"bytes_sent"`
	BytesReceived uint64 `json:"bytes_received"`
	// BytesFromServers and BytesFromReaders add up to BytesReceived.
	BytesFromServers uint64 `json:"bytes_from_servers"`
	BytesFromReaders uint64 `json:"bytes_from_readers"`
	// BytesRelayed counts the pieces that other readers got from this one.
	BytesRelayed uint64 `json:"bytes_relayed"`
	// Links has the servers that it uses, and the last reader that it followed.
	Links []Link `json:"links"`
}

// Link describes the connections to one process.
type Link struct {
	// Peer is "server" or "reader".
	Peer      string `json:"peer"`
	Address   string `json:"address"`
	Encrypted bool   `json:"encrypted"`
}

const toServer, toReader = "server", "reader"

// Stats reads the counters.
func (r *Reader) Stats() Stats {
	servers, leaders, followers := &r.dialer.Traffic, &r.peers.Traffic, r.host.Traffic()
	s := Stats{
		BytesSent:        servers.Sent.Load() + leaders.Sent.Load() + followers.Sent.Load(),
		BytesFromServers: servers.Received.Load(),
		BytesFromReaders: leaders.Received.Load() + followers.Received.Load(),
		BytesRelayed:     r.host.Relayed(),
		Links:            r.links.list(),
	}
	s.BytesReceived = s.BytesFromServers + s.BytesFromReaders
	return s
}

// links is safe for concurrent use.
type links struct {
	mutex     sync.Mutex
	byAddress map[string]Link
}

func (l *links) note(peer, address string, client *gateway.Client) {
	if peer == toReader {
		l.forget(func(link Link) bool { return link.Peer == toReader })
	}
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.byAddress == nil {
		l.byAddress = map[string]Link{}
	}
	l.byAddress[address] = Link{peer, address, client.Encrypted()}
}

func (l *links) forget(stale func(Link) bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	maps.DeleteFunc(l.byAddress, func(_ string, link Link) bool { return stale(link) })
}

func (l *links) list() []Link {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	all := slices.AppendSeq([]Link{}, maps.Values(l.byAddress))
	slices.SortFunc(all, func(a, b Link) int { return cmp.Compare(a.Address, b.Address) })
	return all
}

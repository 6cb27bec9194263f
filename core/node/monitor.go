package node

import (
	"log/slog"
	"maps"
	"slices"
	"strconv"

	"github.com/gradwire/gradwire/core"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/observe/metrics"
)

// endpoint is the process's, as are the goroutines and descriptors that it counts.
var endpoint metrics.Endpoint

// serveMetrics does nothing unless GRADWIRE_METRICS is set. A dedicated scheduler's node ID follows that of the last
// server that the job forms with.
func serveMetrics(settings config.Config, node int, log *slog.Logger, collect func(*metrics.Page)) (address string, stop func()) {
	if settings.Metrics == (config.Metrics{}) {
		return "", func() {}
	}
	rank := node
	switch settings.Role {
	case config.Server:
		rank -= settings.Ranks()
		if rank >= settings.NumServers {
			node++ // past the scheduler's port
		}
	case config.Scheduler:
		rank = 0
	}
	labels := []metrics.Label{{Name: "role", Value: string(settings.Role)}, {Name: "rank", Value: strconv.Itoa(rank)}}
	return endpoint.Add(settings.Metrics.Address(node), log, labels, func(page *metrics.Page) {
		page.Add("gradwire_info", "Always 1, for each node of the process.", 1, metrics.Label{Name: "version", Value: core.Version})
		collect(page)
	})
}

// collectMetrics takes the lock itself.
func (n *Node) collectMetrics(page *metrics.Page) {
	n.Loop.Do(func() {
		if n.Roster == nil || n.Loop.Closed() {
			return
		}
		stats, a := n.Stats(), &n.activity
		page.Add("gradwire_sent_bytes_total", "Wire bytes sent to other nodes.", float64(stats.BytesSent))
		page.Add("gradwire_received_bytes_total", "Wire bytes received from other nodes.", float64(stats.BytesReceived))
		page.Add("gradwire_reconnections_total", "Data connections that replaced a dropped one.", float64(stats.Reconnections))
		page.Add("gradwire_mapped_bytes", "Memory mapped for tensor data.", float64(stats.MappedBytes))
		page.Add("gradwire_links", "Open links to other nodes.", float64(len(stats.Links)))
		page.Add("gradwire_lost_peers_total", "Nodes that this one has heard to be lost.", float64(a.lostPeers))
		page.Add("gradwire_pending_requests", "Requests that have yet to complete.", float64(a.pending))
		page.Add("gradwire_wait_seconds_total", "Time with at least one request pending.", a.timeWaited().Seconds())
		for _, kind := range slices.Sorted(maps.Keys(a.requests)) {
			page.Add("gradwire_requests_total", "Requests begun.", float64(a.requests[kind]), metrics.Label{Name: "kind", Value: kind})
		}
		for _, late := range slices.Sorted(maps.Keys(a.delays)) {
			page.Add("gradwire_delay_seconds_total", "Sampled time spent waiting for a worker to make its call.", a.delays[late],
				metrics.Label{Name: "late_rank", Value: strconv.Itoa(late)})
		}
		page.Add("gradwire_rounds_total", "Rounds that this node's server has closed.", float64(stats.closedRounds))
		page.Add("gradwire_stored_bytes", "Values on this node's server.", float64(stats.StoredBytes))
		page.Add("gradwire_reader_connections", "Open connections from readers.", float64(stats.Readers))
		page.Add("gradwire_reader_sent_bytes_total", "Bytes sent to readers.", float64(stats.ReaderBytesSent))
		page.Add("gradwire_reader_received_bytes_total", "Bytes received from readers.", float64(stats.ReaderBytesReceived))
		n.collectMapMetrics(page)
	})
}

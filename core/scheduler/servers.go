package scheduler

import (
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/ids"
	"github.com/gradwire/gradwire/core/base/status"
)

// MaxAddedServers bounds the servers that a job has beyond those that it formed with.
const MaxAddedServers = 1024

// addServer gives a server a departed one's ID, or the next. It reports whether the newcomer was answered.
func (s *Scheduler) addServer(newcomer applicant) bool {
	if !newcomer.Joins && (!s.Replicated() || s.ended || s.stateLost) {
		return false
	}
	node := newcomer.node()
	if node < 0 {
		node = len(s.nodes)
		if at := slices.IndexFunc(s.nodes[s.roster.Workers:], nodeRecord.vacant); at >= 0 {
			node = s.roster.Workers + at
		}
	}
	switch refusal := s.refuseServer(newcomer, node); {
	case refusal != nil:
		s.reply(newcomer.session, Message{Kind: Refused, Failure: status.From(refusal)})
	case !s.Replicated():
		s.reply(newcomer.session, Message{Kind: Stale, Text: "the job has yet to open a store"})
	case node > len(s.nodes) || node < len(s.nodes) && !s.nodes[node].vacant():
		s.reply(newcomer.session, Message{Kind: Stale, Text: "its rank is still held by a running server, or a lower one has yet to join"})
	case s.spansHosts && strings.HasPrefix(newcomer.Contact.TCP, "127."):
		s.reply(newcomer.session, Message{Kind: Stale})
	default:
		s.seat(node, newcomer)
	}
	return true
}

func (s *Scheduler) refuseServer(newcomer applicant, node int) error {
	if conflict := s.disagreement(newcomer); conflict != nil {
		return conflict
	}
	switch {
	case s.ended || s.stateLost:
		return status.Errorf(status.PeerLost, "%v came too late: the job has ended or failed", newcomer)
	case !s.Replicated() && (s.keyed || s.programmed || s.roster.Replicas == 1):
		return status.Errorf(status.Config, "%v cannot join a job that keeps one copy of its keys, since they never move; "+
			"start the job with GRADWIRE_REPLICAS=2, as in `gradwire launch --replicas 2`", newcomer)
	case newcomer.Program:
		return status.Errorf(status.Config, "%v has a custom handler, whose state cannot be copied, so it cannot join a replicated job", newcomer)
	case node >= s.roster.limit():
		return status.Errorf(status.Config, "%v is one too many: a job takes at most %d servers beyond its first", newcomer, MaxAddedServers)
	case !newcomer.Joins && node >= s.roster.Workers+s.roster.Servers:
		return status.Errorf(status.Config, "%v is one too many for a job of %v; to add it, use `gradwire server --join`", newcomer, s.roster.Size)
	}
	return nil
}

// limit is the most nodes that a job can come to have.
func (s Size) limit() int { return min(s.Workers+s.Servers+MaxAddedServers, ids.Limit) }

package scheduler

import (
	"cmp"
	"slices"

	"github.com/gradwire/gradwire/core/base/status"
)

// Each node joins and leaves, and every other must hear of it. A message for each would make a job's messages grow with
// the square of its size. So such news is held until Flush, and one message then tells of many nodes.
// Any other message to a node that has joined flushes the news first, and so never overtakes it.

// topic is what the nodes of one message have in common.
type topic struct {
	kind    Kind // Left, Finished or Gone
	group   uint64
	failure status.Error
	step    uint32
}

type news struct {
	// applied is set if those who wait have yet to hear of an applicant.
	applied bool
	// filled is set if some placement has reports of fills. Other messages may overtake those.
	filled bool
	topics []topic // in the order of their first nodes
	nodes  map[topic][]int
}

// stages are the order in which one node departs.
var stages = map[Kind]int{Left: 0, Finished: 1, Gone: 2}

func (n *news) add(about topic, node int) {
	if n.nodes == nil {
		n.nodes = map[topic][]int{}
	}
	if n.nodes[about] == nil {
		n.topics = append(n.topics, about)
	}
	n.nodes[about] = append(n.nodes[about], node)
}

// HasNews reports whether Flush is due. It may come late, at the cost of delaying the news.
func (s *Scheduler) HasNews() bool { return s.news.applied || s.news.filled || len(s.news.topics) > 0 }

// Flush sends the news that is held.
func (s *Scheduler) Flush() {
	if s.news.filled && !s.ended {
		s.settle()
	}
	s.news.filled = false
	s.flushDepartures()
}

func (s *Scheduler) flushDepartures() {
	held := s.news
	s.news = news{filled: held.filled}
	if held.applied && !s.Formed() && !s.ended {
		s.post(s.applicants.sessions(), Message{Kind: Missing, Text: s.Missing()})
	}
	slices.SortStableFunc(held.topics, func(a, b topic) int { return cmp.Compare(stages[a.kind], stages[b.kind]) })
	for _, about := range held.topics {
		message := Message{Kind: about.kind, Group: about.group, Step: about.step, Nodes: held.nodes[about]}
		slices.Sort(message.Nodes)
		if about.failure != (status.Error{}) {
			message.Failure = &about.failure
		}
		if about.kind == Left {
			s.tell(s.groups[about.group], message)
		} else {
			s.broadcast(message)
		}
	}
}

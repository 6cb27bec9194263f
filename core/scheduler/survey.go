package scheduler

import "slices"

// A survey is asked for by a process that has not joined. The scheduler only relays it, and keeps nothing of it.
const (
	Survey   Kind = "survey"   // to the scheduler
	Counted  Kind = "counted"  // Census, to the surveyor, until it has every node
	Polled   Kind = "polled"   // Poll, to each node
	Reported Kind = "reported" // Poll and Report to the scheduler, then Node and Report to the surveyor
)

const (
	// The lists of a job's reports share surveyItems, so that a survey of a large job stays small.
	surveyItems    = 4096
	maxReportItems = 32
)

// Census is the job as its scheduler sees it, with the next page of its nodes. Its Size counts added servers too.
type Census struct {
	Size
	Formed     bool     `json:"formed"`
	Elastic    bool     `json:"elastic"`
	Replicated bool     `json:"replicated"`
	Nodes      []Status `json:"nodes"`
	// FirstServers is how many the job formed with. Size counts those that joined too.
	FirstServers int `json:"first_servers"`
	// Maps are whole, and come with the first page.
	Maps []*MapUpdate `json:"maps,omitempty"`
}

// Status is one node's line of a Census.
type Status struct {
	Name string `json:"name"`
	// Role is "worker" or "server", and Rank its number among those.
	Role string `json:"role"`
	Rank int    `json:"rank"`
	Host string `json:"host"`
	PID  int    `json:"pid"`
	// State is "missing" or "joining" until the job forms, and then "active", "finished", "gone" or "lost".
	// A rank that the job has yet to grow to is "vacant". A server that hands over is "draining", and then "drained".
	State string `json:"state"`
}

// Polled reports whether the scheduler has asked the node for a report.
func (s Status) Polled() bool {
	return s.State == stateNames[active] || s.State == stateNames[finished] || s.State == "draining"
}

var stateNames = map[state]string{active: "active", finished: "finished", gone: "gone", lost: "lost", unfilled: "vacant"}

// Poll asks a node for a Report whose lists have at most Limit items.
type Poll struct {
	Surveyor Session `json:"surveyor"`
	Limit    int     `json:"limit"`
}

// Report is what a node is doing.
type Report struct {
	BytesSent         uint64  `json:"bytes_sent"`
	BytesReceived     uint64  `json:"bytes_received"`
	SentPerSecond     float64 `json:"sent_per_second"`
	ReceivedPerSecond float64 `json:"received_per_second"`
	RequestsPerSecond float64 `json:"requests_per_second"`
	StoredBytes       int     `json:"stored_bytes"`
	PendingRequests   int     `json:"pending_requests"`
	// Readers counts connections from processes outside the job.
	Readers         int    `json:"readers"`
	ReaderBytesSent uint64 `json:"reader_bytes_sent"`
	// Requests are the oldest of its pending calls, and Rounds the oldest of its server's open rounds.
	Requests []Wait `json:"requests"`
	Rounds   []Wait `json:"rounds"`
	// Delays are the seconds that it has lately waited for each of the latest workers, by node ID.
	Delays map[int]float64 `json:"delays"`
	// Metrics is the address at which its process serves them.
	Metrics string `json:"metrics,omitempty"`
}

// Wait is something that cannot go on yet.
type Wait struct {
	What    string  `json:"what"`
	In      string  `json:"in"`
	Seconds float64 `json:"seconds"`
	// Awaiting are node IDs, and More counts those that were left out.
	Awaiting []int `json:"awaiting"`
	More     int   `json:"more,omitempty"`
	// Late is set if they have yet to make their call. Otherwise they owe data or an answer.
	Late bool `json:"late"`
}

// relaySurvey reports whether the message was part of a survey.
func (s *Scheduler) relaySurvey(from Session, message Message) bool {
	node, joined := s.nodeOf[from]
	switch {
	case message.Kind == Survey && !joined:
		for _, page := range s.census() {
			s.reply(from, Message{Kind: Counted, Census: page})
		}
		poll := &Poll{Surveyor: from, Limit: min(max(surveyItems/max(len(s.nodes), 1), 1), maxReportItems)}
		s.broadcast(Message{Kind: Polled, Poll: poll})
	case message.Kind == Reported && joined && message.Poll != nil:
		if _, toNode := s.nodeOf[message.Poll.Surveyor]; !toNode {
			s.reply(message.Poll.Surveyor, Message{Kind: Reported, Node: node, Report: message.Report})
		}
	default:
		return false
	}
	return true
}

func (s *Scheduler) census() (pages []*Census) {
	nodes, size := s.statuses(), s.roster.Size
	size.Servers = len(nodes) - size.Workers
	for page := range slices.Chunk(nodes, pageNodes) {
		pages = append(pages, &Census{
			Size: size, FirstServers: s.roster.Servers, Formed: s.Formed(), Elastic: s.elastic, Replicated: s.Replicated(), Nodes: page,
		})
	}
	for _, id := range s.groupIDs() {
		if p := s.groups[id].placement; p != nil {
			pages[0].Maps = append(pages[0].Maps, p.current.Whole())
		}
	}
	return pages
}

func (s *Scheduler) statuses() (nodes []Status) {
	add := func(contact Contact, state string) {
		node := len(nodes)
		line := Status{Name: s.roster.Name(node), Role: "worker", Rank: node, Host: contact.HostName, PID: contact.PID, State: state}
		if node >= s.roster.Workers {
			line.Role, line.Rank = "server", node-s.roster.Workers
		}
		nodes = append(nodes, line)
	}
	for node, record := range s.nodes {
		switch server := node >= s.roster.Workers; {
		case server && record.draining && record.state == active:
			add(s.roster.Contacts[node], "draining")
		case server && record.state == gone:
			add(s.roster.Contacts[node], "drained")
		default:
			add(s.roster.Contacts[node], stateNames[record.state])
		}
	}
	if s.Formed() {
		return nodes
	}
	for node, waiting := range s.applicants.byID(s.roster.Size) {
		switch {
		case waiting != nil && !s.ended:
			add(waiting.Contact, "joining")
		case s.roster.startsVacant(node):
			add(Contact{}, stateNames[unfilled])
		default:
			add(Contact{}, "missing")
		}
	}
	return nodes
}

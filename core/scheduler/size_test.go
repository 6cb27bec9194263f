package scheduler

import (
	"encoding/json"
	"fmt"
	"slices"
	"testing"
)

// costs are those of one node, from joining to its release.
type costs struct{ messages, bytes, largestMessage int }

// lifeOf runs a job through a store and a barrier, with a Flush after every tenth of its nodes has spoken.
// All that the last node sends and receives passes through JSON.
func lifeOf(t *testing.T, workers int) (last costs) {
	size := Size{Workers: workers}
	scheduler, roster := NewScheduler(size, 0), Roster{Size: size}
	carry := func(message Message) (arrived Message) {
		text, _ := json.Marshal(message)
		last = costs{last.messages + 1, last.bytes + len(text), max(last.largestMessage, len(text))}
		if err := json.Unmarshal(text, &arrived); err != nil {
			t.Fatal(err)
		}
		return arrived
	}
	heard := map[Kind]int{}
	everyone := func(say func(rank int) Message) {
		for rank := range workers {
			message := say(rank)
			if rank == workers-1 {
				message = carry(message)
			}
			scheduler.Receive(Session(rank), message)
			if rank%(workers/10) == 0 {
				scheduler.Flush()
			}
			for _, delivery := range scheduler.Drain() {
				if slices.Contains(delivery.To, Session(workers-1)) {
					arrived := carry(delivery.Message)
					heard[arrived.Kind] += max(1, len(arrived.Nodes))
					roster.Add(arrived.Page)
				}
			}
		}
	}
	var contacts []Contact
	var ranks []int
	for rank := range workers {
		host := fmt.Sprintf("node%05d", rank/8)
		ranks = append(ranks, rank)
		contacts = append(contacts, Contact{HostName: host, HostID: "boot of " + host, PID: 10000 + rank%8, TCP: host + ":40000", Loops: 2})
	}
	everyone(func(rank int) Message {
		return Message{Kind: Join, Application: &Application{Rank: rank, Size: size, Contact: contacts[rank], Cores: Cores{Machine: contacts[rank].HostID}}}
	})
	if !slices.Equal(roster.Contacts, contacts) {
		t.Fatal("the roster did not arrive as the nodes applied")
	}
	everyone(func(int) Message {
		return Message{Kind: Open, Group: 1, Spec: &GroupSpec{Members: ranks, Servers: ranks}}
	})
	for _, kind := range []Kind{Arrive, Leave, Finish} {
		everyone(func(int) Message { return Message{Kind: kind, Group: 1} })
	}
	if heard[Passed] != 1 || heard[Left] != workers || heard[Finished] != workers || heard[Released] != 1 {
		t.Fatalf("of %d workers, the last heard %v", workers, heard)
	}
	return last
}

func TestNoMessageGrowsWithTheJob(t *testing.T) {
	const fewer, growth = 300, 5
	small, large := lifeOf(t, fewer), lifeOf(t, growth*fewer)
	if large.largestMessage > small.largestMessage+16 || large.bytes > growth*small.bytes || large.messages > small.messages+growth {
		t.Errorf("a node's costs are %+v among %d, and %+v among %d", small, fewer, large, growth*fewer)
	}
}

func TestAMalformedPageIsRefused(t *testing.T) {
	for _, page := range []Page{
		{{Places: make([]int, 3+MaxAddedServers), Contacts: make([]Contact, 3+MaxAddedServers)}},
		{{Places: []int{1}, Contacts: make([]Contact, 1)}},
		{{Places: []int{0, 1}, Contacts: make([]Contact, 1)}},
	} {
		if roster := (Roster{Size: Size{Workers: 2}}); roster.Add(page) {
			t.Errorf("it took %+v", page)
		}
	}
}

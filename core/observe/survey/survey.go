// Package survey asks a running job what it is doing, without joining it. A survey changes nothing in the job,
// and ends within its time limit even if the scheduler or a node is frozen.
package survey

import (
	"context"
	"errors"
	"time"

	"github.com/gradwire/gradwire/core/base/signals"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/scheduler/control"
)

// patience is how long a node has to report before it counts as silent.
const patience = time.Second

// Survey is a job at one moment. docs/monitoring.md describes its JSON.
type Survey struct {
	Rendezvous string `json:"rendezvous"`
	scheduler.Size
	Formed     bool `json:"formed"`
	Elastic    bool `json:"elastic"`
	Replicated bool `json:"replicated"`
	// FirstServers is the job's GRADWIRE_NUM_SERVERS.
	FirstServers int `json:"first_servers"`
	// Stores are those that are replicated.
	Stores []Store `json:"stores"`
	// Nodes are in the order of their IDs.
	Nodes   []Node           `json:"nodes"`
	Slowest *Slowest         `json:"slowest"`
	Waiting []scheduler.Wait `json:"waiting"`
}

// Node is one worker or server.
type Node struct {
	scheduler.Status
	// Silent is set if it was asked and did not answer.
	Silent bool              `json:"silent"`
	Report *scheduler.Report `json:"report"`
}

// Take surveys the job that the arguments name, or else the only one that this user runs on this host.
func Take(arguments config.Arguments, getenv func(string) string) (*Survey, error) {
	settings, err := config.ResolveSurvey(arguments, getenv)
	if err != nil {
		return nil, err
	}
	if err := Find(&settings, getenv); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(context.Background(), settings.Timeout)
	defer cancel()
	// The caller may be a thread of the host, whose signals must not wait for a frozen scheduler.
	var survey *Survey
	answered := make(chan struct{})
	status.Go(func(crash error) {
		err = crash
		close(answered)
	}, func() {
		survey, err = ask(ctx, settings)
		close(answered)
	})
	signals.Await(answered, -1)
	if err != nil {
		return nil, explain(ctx, settings, err)
	}
	survey.Slowest = slowest(survey.Nodes)
	survey.Waiting = waiting(survey.Nodes)
	return survey, nil
}

func ask(ctx context.Context, settings config.Config) (*Survey, error) {
	connection, err := control.Dial(ctx, settings)
	if err != nil {
		return nil, err
	}
	// Close ends Receive at once, but then waits for the scheduler, which may be frozen.
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	context.AfterFunc(ctx, connection.Close)
	connection.Send(scheduler.Message{Kind: scheduler.Survey})
	survey := &Survey{Rendezvous: settings.Rendezvous.String(), Stores: []Store{}}
	for whole := false; !whole; whole = len(survey.Nodes) >= survey.Workers+survey.Servers {
		answer, err := connection.Receive()
		if err != nil {
			return nil, err
		}
		census := answer.Census
		if census == nil {
			return nil, errors.New("it did not answer with a census")
		}
		survey.Size, survey.Formed, survey.Elastic = census.Size, census.Formed, census.Elastic
		survey.Replicated = census.Replicated
		survey.FirstServers = census.FirstServers
		for _, update := range census.Maps {
			whole, err := update.Apply(nil)
			if err != nil {
				return nil, err
			}
			survey.Stores = append(survey.Stores, storeOf(whole))
		}
		for _, node := range census.Nodes {
			survey.Nodes = append(survey.Nodes, Node{Status: node, Silent: node.Polled()})
		}
	}
	defer time.AfterFunc(patience, hangUp).Stop()
	collect(connection, survey.Nodes)
	return survey, nil
}

// collect takes reports until no node is silent, or the connection ends.
func collect(connection *control.Connection, nodes []Node) {
	silent := 0
	for _, node := range nodes {
		if node.Silent {
			silent++
		}
	}
	for silent > 0 {
		message, err := connection.Receive()
		if err != nil {
			return
		}
		if id := message.Node; message.Report != nil && id >= 0 && id < len(nodes) && nodes[id].Silent {
			nodes[id].Silent = false
			nodes[id].Report = message.Report
			silent--
		}
	}
}

func explain(ctx context.Context, settings config.Config, cause error) error {
	switch code := status.CodeOf(cause); {
	case code == status.Auth:
		return status.Errorf(code, "the job at %v has another token; set GRADWIRE_TOKEN to the job's, "+
			"or ask as the job's user on its scheduler's host", settings.Rendezvous)
	case code == status.Config:
		return cause
	case ctx.Err() != nil || errors.Is(cause, context.DeadlineExceeded):
		return status.Errorf(status.Timeout, "the scheduler at %v did not answer in time, so it is frozen or cut off", settings.Rendezvous)
	}
	return status.Errorf(status.PeerLost, "no job is running at %v: %v", settings.Rendezvous, cause)
}

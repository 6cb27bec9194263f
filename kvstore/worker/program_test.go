package worker_test

import (
	"cmp"
	"testing"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/node"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/worker"
)

// startProgram starts a job whose one server takes commands.
func startProgram(t *testing.T, workers int) (*job, *server.Program) {
	j := startJob(t, layout{workers, 0, "auto"})
	j.servers = 1
	scheduler, err := node.RunScheduler(j.settings(config.Scheduler, 0))
	check(t, err)
	program, err := server.RunProgram(worker.NewProcess(), j.settings(config.Server, 0), server.CommandEvent)
	check(t, err)
	j.roles = append(j.roles, scheduler, program.Node.Done)
	return j, program
}

func TestAReplacementDoesNotGetTheReplyToItsPredecessorsCommand(t *testing.T) {
	j, program := startProgram(t, 2)
	stores := j.open(elastic)
	ask := func(store *worker.Store) (command *worker.Command, event uint64) {
		command, err := store.SendCommand(0, 1, nil)
		check(t, err)
		command.Watch(func() {})
		_, err = program.Next(patience, func(taken *server.Event) { event = taken.ID })
		check(t, err)
		return command, event
	}
	_, stale := ask(stores[1])
	stores[1].Node.Done.Cancel()
	command, fresh := ask(j.reopen(1))
	check(t, cmp.Or(program.Answer(stale, []byte("stale"), nil), program.Answer(fresh, []byte("fresh"), nil)))
	check(t, began(&command.Request, nil).wait())
	if reply, err := command.Reply(0); string(reply) != "fresh" {
		t.Fatalf("the reply is %q, %v", reply, err)
	}
}

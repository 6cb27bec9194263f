package node

import (
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/loop"
	"github.com/gradwire/gradwire/core/node/mesh"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport"
)

// Simulator stands in for the clock, the compute pool and the goroutines of a process's nodes.
// Such a node opens no socket, and runs only when it is called.
type Simulator interface {
	Now() time.Time
	// After calls work, without a lock, once delay has passed.
	After(delay time.Duration, work func())
	// Compute must lead to the job's Run, and then to its Finish within the loop's Do, unless the loop closes first.
	Compute(on *loop.Loop, job loop.Job)
	// Go runs work as a coroutine, which must block only in Request.Wait. That calls Await.
	Go(work func())
	// Await suspends the running coroutine until the work has completed.
	Await(work Waitable)
	// Start is given each new node.
	Start(Simulated)
}

// Go is status.Go for work that blocks only in Request.Wait, which lets a simulator schedule it. It needs no lock.
func (n *Node) Go(failed func(error), work func()) {
	if n.simulator != nil {
		n.simulator.Go(work)
		return
	}
	status.Go(failed, work)
}

// Simulated has the calls that a real node's goroutines make. They take the locks themselves.
type Simulated struct {
	*Node
	process *Process
}

// Application is what the node would send to the scheduler.
func (s Simulated) Application(contact scheduler.Contact, cores scheduler.Cores) *scheduler.Application {
	return s.application(contact, cores)
}

// Welcome takes the scheduler's answer to the node's application, which the simulator makes for it.
func (s Simulated) Welcome(id int, roster *scheduler.Roster, channel Channel, linker Linker) {
	s.Loop.Do(func() { s.welcomed(id, roster, channel, linker) })
}

// Hear takes one of the scheduler's later messages.
func (s Simulated) Hear(message scheduler.Message) { s.receive(message) }

// LoseScheduler says that the connection to the scheduler has ended.
func (s Simulated) LoseScheduler(cause error) { s.Loop.Do(func() { s.schedulerLost(cause) }) }

// Linked is mesh.Hooks.Linked.
func (s Simulated) Linked(route mesh.Route, incarnation int, link transport.Link, err error) {
	s.linked(route, incarnation, link, err)
}

// Tick holds requests and steps to their deadlines, which a real node does four times a second.
func (s Simulated) Tick() { s.Loop.Do(func() { s.tick(s.Now()) }) }

// Sites has one site for each loop, once the node has been welcomed.
func (s Simulated) Sites() []*Site { return s.sites }

// Server is the one on a loop.
func (s Simulated) Server(loop int) Server { return s.sites[loop].server }

// Stopped reports whether the node is due for End.
func (s Simulated) Stopped() bool { return s.ctx.Err() != nil }

// End frees a node that has stopped, and completes its Done.
func (s Simulated) End() { s.process.end(s.Node) }

package node

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/gradwire/gradwire/core/arena"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/loop"
)

// Process holds a program's nodes. It is safe for concurrent use, and its methods take loops' locks themselves.
type Process struct {
	// Install adds loop 0's services to a node that has yet to start.
	Install func(*Node)
	// InstallServer makes each loop's server, under that loop's lock, once the job has formed and before any frame arrives.
	InstallServer func(*Site) Server
	// Dropped, if set, is called when a job goes on without one of the nodes.
	Dropped func()
	// Simulator is nil outside a simulation.
	Simulator Simulator
	// HostID, if set, stands in for the real one, which lets one program lay out a job of several hosts.
	HostID string
	// Arena lets a test choose how the nodes share memory.
	Arena arena.Options

	mutex sync.Mutex
	nodes map[*Node]struct{}
}

// Open makes a customer of the node that settings describe, which it starts if there is none.
// A private node is never shared, and leaves its job with its last customer.
// setUp runs under the lock, before any frame can reach the customer.
func (p *Process) Open(settings config.Config, private bool, options Options, setUp func(*Customer)) error {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	for node := range p.nodes {
		running := node.Config
		if private || node.private || running.Role != config.Worker ||
			running.Rendezvous != settings.Rendezvous || running.Rank != settings.Rank {
			continue
		}
		if accepted, err := node.openIfRunning(settings, options, setUp); accepted {
			return err
		}
	}
	node, err := p.add(settings, private)
	if err != nil {
		return err
	}
	if err = node.Open(options, setUp); err != nil {
		node.stop(err)
	}
	p.start(node)
	return err
}

// Open makes another customer of this node. It takes the lock itself.
func (n *Node) Open(options Options, setUp func(*Customer)) error {
	accepted, err := n.openIfRunning(n.Config, options, setUp)
	if !accepted {
		if cause := context.Cause(n.ctx); status.CodeOf(cause) > status.Cancelled {
			return cause
		}
		return status.Errorf(status.Argument, "the parent store's node has left its job")
	}
	return err
}

func (n *Node) openIfRunning(settings config.Config, options Options, setUp func(*Customer)) (accepted bool, err error) {
	n.Loop.Do(func() {
		accepted = !n.finishing && n.ctx.Err() == nil
		if !accepted {
			return
		}
		if running := n.Config; running.Size() != settings.Size() || running.Token != settings.Token && !running.Alone() {
			err = status.Errorf(status.Config, "this process has already joined the job at %v, of %d workers and %d servers, "+
				"with another size or token; call shutdown first, or use another rendezvous", n.rendezvous, running.NumWorkers, running.NumServers)
			return
		}
		var customer *Customer
		customer, err = n.open(options)
		if err == nil {
			setUp(customer)
			n.whenJoined(customer.announce)
		}
	})
	return accepted, err
}

func (p *Process) add(settings config.Config, private bool) (*Node, error) {
	node, err := newNode(settings, private, p.Simulator)
	if err != nil {
		return nil, err
	}
	node.hostID = p.HostID
	node.openArena(p.Arena)
	node.installServer = p.InstallServer
	node.dropped = p.Dropped
	node.Loop.Do(func() { p.Install(node) })
	if p.nodes == nil {
		p.nodes = map[*Node]struct{}{}
	}
	p.nodes[node] = struct{}{}
	return node, nil
}

func (p *Process) end(node *Node) {
	outcome := node.teardown()
	p.mutex.Lock()
	delete(p.nodes, node)
	p.mutex.Unlock()
	node.Done.Complete(outcome)
}

func (p *Process) start(node *Node) {
	if p.Simulator != nil {
		p.Simulator.Start(Simulated{node, p})
		return
	}
	end := func() { p.end(node) }
	status.Go(func(err error) {
		node.stop(err)
		status.Go(node.Done.Complete, end)
	}, func() {
		node.run()
		status.Go(node.Done.Complete, end)
	})
}

// RunServer starts a dedicated server. Unless install is nil, it takes the place of InstallServer.
func (p *Process) RunServer(settings config.Config, install func(*Site) Server) (*Node, error) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	settings.Program = install != nil
	node, err := p.add(settings, false)
	if err != nil {
		return nil, err
	}
	if install != nil {
		node.installServer = install
	}
	p.start(node)
	return node, nil
}

// workers leaves out dedicated servers, which belong to whoever waits for them.
func (p *Process) workers() []*Node {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Keys(p.nodes)), func(node *Node) bool { return node.Config.Role != config.Worker })
}

// Shutdown closes every customer, and completes once no peer needs this process's worker nodes.
func (p *Process) Shutdown() *Task {
	nodes := p.workers()
	for _, node := range nodes {
		node.Loop.Do(node.finish)
	}
	task := NewTask(func() {
		for _, node := range nodes {
			node.Done.Cancel()
		}
	})
	status.Go(task.Complete, func() {
		var outcome error
		for _, node := range nodes {
			// A peer's failure is no failure of the shutdown.
			node.Done.Wait(loop.Forever)
			if status.CodeOf(node.Done.Result()) == status.Cancelled {
				outcome = node.Done.Result()
			}
		}
		task.Complete(outcome)
	})
	return task
}

// Quiesce closes every customer and waits for that. Without flush it fails them first, which waits for nobody.
func (p *Process) Quiesce(flush bool) {
	var closing []*Request
	for _, node := range p.workers() {
		defer node.Trace.Flush() // the process may exit with the node still running
		node.Loop.Do(func() {
			for _, customer := range node.customers {
				if !flush && customer.closing == nil {
					customer.Fail(status.Errorf(status.Cancelled, "its process is exiting with an error"))
				}
				customer.beginClose()
				closing = append(closing, customer.closing)
			}
		})
	}
	for _, request := range closing {
		request.Wait(loop.Forever)
	}
}

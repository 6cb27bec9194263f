package node

import (
	"github.com/gradwire/gradwire/core/gateway"
)

// openGateway makes the node's Readers. A job of one has no data port, so it takes readers at its scheduler's.
func (n *Node) openGateway() {
	if n.Config.Alone() && n.scheduler != nil {
		n.Readers = n.scheduler.Readers
	} else {
		n.Readers = gateway.New(n.Config, n.Log)
	}
}

// OnLoop runs work under one loop's lock, for a goroutine that holds none. Callers take turns. It does nothing and returns false if the
// job has yet to form, or the node has no such loop. It may be called until Readers has closed.
func (n *Node) OnLoop(index int, work func(Server)) bool {
	sites := n.formedSites.Load()
	if sites == nil || index < 0 || index >= len(*sites) {
		return false
	}
	site := (*sites)[index]
	site.Loop.DoInTurn(func() { work(site.server) })
	return true
}

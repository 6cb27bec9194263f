package shard

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/fifo"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// certifier makes a staged push count on all of its key's parts, or on none.
//
// Every part gets every push of a session, in the same order. Each tells the coordinator how many it has whole, and the
// least of those counts is certified. When a worker departs, every part sends its final count, so a push that is whole
// everywhere counts even then. All parts hear the certificates in one order.
type certifier struct {
	*scope
	decided func(*push)

	sessions map[protocol.Session]*session
	receipts map[protocol.Session]*receipts // at the coordinator
}

// session is one worker process's pushes here. The last of them are undecided.
type session struct {
	pushes    uint64
	undecided fifo.Queue[*push]
}

// receipts are what the parts have said of one session.
type receipts struct {
	pushes    []uint64 // by part
	ended     int      // parts
	certified uint64
}

func (c *certifier) sessionOf(member int) (protocol.Session, *session) {
	id := protocol.Session{Member: member, Incarnation: c.group.Incarnations[member]}
	if c.sessions == nil {
		c.sessions = map[protocol.Session]*session{}
	}
	if c.sessions[id] == nil {
		c.sessions[id] = new(session)
	}
	return id, c.sessions[id]
}

// received takes a push that is whole here.
func (c *certifier) received(whole *push) {
	id, own := c.sessionOf(whole.from.position)
	own.pushes++
	own.undecided.Push(whole)
	c.sendToPart(coordinator, &protocol.Received{Part: c.index, Session: id, Pushes: own.pushes})
}

// ended says that a member's process will push no more.
func (c *certifier) ended(member int) {
	id, own := c.sessionOf(member)
	c.sendToPart(coordinator, &protocol.Received{Part: c.index, Session: id, Pushes: own.pushes, Ended: true})
	if own.undecided.Len() == 0 {
		delete(c.sessions, id)
	}
}

// handle may be called on nil.
func (c *certifier) handle(message any) error {
	switch message := message.(type) {
	case *protocol.Received:
		if c != nil && c.index == coordinator && message.Part < len(c.layout.Parts) {
			c.count(message)
			return nil
		}
	case *protocol.Certified:
		if c != nil {
			c.decide(message)
			return nil
		}
	}
	return wire.Malformed("a receipt came for a key that takes none")
}

func (c *certifier) count(receipt *protocol.Received) {
	if c.receipts == nil {
		c.receipts = map[protocol.Session]*receipts{}
	}
	t := c.receipts[receipt.Session]
	if t == nil {
		t = &receipts{pushes: make([]uint64, len(c.layout.Parts))}
		c.receipts[receipt.Session] = t
	}
	t.pushes[receipt.Part] = receipt.Pushes
	if receipt.Ended {
		t.ended++
	}
	certificate := &protocol.Certified{Session: receipt.Session, Pushes: slices.Min(t.pushes), Ended: t.ended == len(t.pushes)}
	if certificate.Ended {
		delete(c.receipts, receipt.Session)
	}
	for part, pushes := range t.pushes {
		if certificate.Pushes > t.certified || certificate.Ended && pushes > certificate.Pushes {
			c.sendToPart(part, certificate)
		}
	}
	t.certified = certificate.Pushes
}

func (c *certifier) decide(certificate *protocol.Certified) {
	own := c.sessions[certificate.Session]
	for own != nil && own.undecided.Len() > 0 {
		certified := own.pushes-uint64(own.undecided.Len()) < certificate.Pushes
		if !certified && !certificate.Ended {
			return
		}
		oldest := own.undecided.Pop()
		oldest.fate = counts
		if !certified {
			oldest.fate = dropped
			oldest.release()
		}
		c.decided(oldest)
	}
	if certificate.Ended {
		delete(c.sessions, certificate.Session)
	}
}

// Undecided reports whether a push of one of the sessions is whole here, and may yet count or be dropped.
func (s *Shard) Undecided(among func(protocol.Session) bool) bool {
	if s.certifier != nil {
		for id, own := range s.certifier.sessions {
			if own.undecided.Len() > 0 && among(id) {
				return true
			}
		}
	}
	return false
}

// free may be called on nil.
func (c *certifier) free() {
	if c == nil {
		return
	}
	for _, own := range c.sessions {
		for own.undecided.Len() > 0 {
			own.undecided.Pop().release()
		}
	}
}

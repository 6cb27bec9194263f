package worker

import (
	"slices"

	"github.com/gradwire/gradwire/kvstore/protocol"
)

// rollCall is a message that every loop must answer within one epoch. A new epoch begins it again, since a loop that
// has answered may then have the partitions of one that had not.
type rollCall struct {
	message protocol.Message
	// take gets each reply, unless it is nil. An error means that the server broke the protocol.
	take   func(reply protocol.Message) error
	done   func()
	ticket uint64
	owed   int
}

func (s *Store) callRoll(call *rollCall) {
	s.connect()
	s.rollCalls = append(s.rollCalls, call)
	if s.recovery.phase == live {
		s.askEveryLoop(call)
	}
}

func (s *Store) askEveryLoop(call *rollCall) {
	call.ticket, call.owed = s.newTicket(), len(s.links.everyLoop())
	s.links.postToEveryLoop(protocol.Address{Ticket: call.ticket}, call.message)
}

// answerRollCall ignores a reply that is to none.
func (s *Store) answerRollCall(ticket uint64, reply protocol.Message) error {
	at := slices.IndexFunc(s.rollCalls, func(call *rollCall) bool { return call.ticket == ticket })
	if at < 0 {
		return nil
	}
	call := s.rollCalls[at]
	if call.take != nil {
		if err := call.take(reply); err != nil {
			return err
		}
	}
	call.owed--
	if call.owed == 0 {
		s.rollCalls = slices.Delete(s.rollCalls, at, at+1)
		call.done()
	}
	return nil
}

// fence is Customer.FenceServers for a replicated store, where a link's round trip vouches for nothing. By then each
// earlier push or request is committed, or else waits in an open round and is kept.
func (s *Store) fence(settle bool, passed func()) {
	s.recovery.uncommitted.after(func() { s.callRoll(&rollCall{message: &protocol.Fence{Settle: settle}, done: passed}) })
}

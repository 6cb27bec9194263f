package worker

import (
	"slices"

	"github.com/gradwire/gradwire/core/base/buffer"
	"github.com/gradwire/gradwire/core/transport"
	"github.com/gradwire/gradwire/kvstore/protocol"
)

// KeptPushes is how many pushes of one key a replicated store keeps. A further one waits, unless the store is closing.
const KeptPushes = protocol.MaxOpenRounds + 1

// kept is what a replicated store has sent to one part, or to the directory, and may have to send again.
type kept struct {
	messages []keptMessage
	channel  *channel // nil for the directory
	// uncommitted is its place in the store's tally, or nil.
	uncommitted *batch

	// A push or an init has its access. units counts those that it added to the channel's credit.
	access           *access
	units            int
	whole, committed bool

	// A request has a ticket, and then may be nil. pages counts those of its reply that have come, and repeated those
	// of them that are still to come again.
	ticket          uint64
	then            func()
	pages, repeated int
}

type keptMessage struct {
	fields []byte
	data   *buffer.Buffer // or nil
	// borrowed is the caller's memory, in place of data. An init has that until its key is committed.
	borrowed []byte
}

// message points into the kept data. A pull is asked again by itself, since it may be answered before its push commits everywhere.
func (k keptMessage) message() protocol.Message {
	data := k.borrowed
	if k.data != nil {
		data = k.data.Data
	}
	message, _ := protocol.Unmarshal(k.fields, data)
	if push, pushes := message.(*protocol.Push); pushes {
		push.ThenPull = false
	}
	return message
}

// hasRound reports whether it is a push, or the forfeit that stands for one.
func (k *kept) hasRound() bool {
	return k.access != nil && (k.access.call.verb != verbInit || k.access.forfeit != nil)
}

// isOpen reports whether it may be waiting for other members.
func (k *kept) isOpen() bool { return k.hasRound() && !k.committed && !k.channel.key.async() }

// add keeps a message, and returns the buffer that has its data. That is the lender, if the data is in a buffer already.
func (s *Store) add(to *kept, message protocol.Message, lender transport.Lender) *buffer.Buffer {
	fields, data := protocol.Marshal(message)
	held := keptMessage{fields: fields}
	var err error
	switch lent, pooled := lender.(*buffer.Buffer); {
	case len(data) == 0:
	case pooled:
		held.data = lent.Retain()
	default:
		held.data, err = s.Node.Loop.Pool.Copy(data)
	}
	if err != nil {
		s.Fail(err)
		return nil
	}
	to.messages = append(to.messages, held)
	s.recovery.keptBytes += len(data)
	return held.data
}

func (s *Store) discard(k *kept) {
	for _, held := range k.messages {
		if held.data != nil {
			s.recovery.keptBytes -= len(held.data.Data)
			held.data.Release()
		}
	}
	k.messages = nil
	delete(s.recovery.requests, k.ticket)
	if k.uncommitted != nil && !s.abandoned {
		s.Node.Loop.Defer(k.uncommitted.leave)
	}
}

// keepRequest sends a request to a part, or with a nil channel to the directory, and keeps it until it is answered.
func (s *Store) keepRequest(to *channel, ticket uint64, message protocol.Message, then func()) {
	r, request := &s.recovery, &kept{channel: to, ticket: ticket, then: then}
	s.add(request, message, nil)
	if s.Failure() != nil {
		s.discard(request)
		return
	}
	switch message.(type) {
	case *protocol.Declare, *protocol.Measure, *protocol.Clip, *protocol.ReadSnapshot: // These wait for other workers, or for a disk.
	default:
		request.uncommitted = r.uncommitted.join()
	}
	r.requests[ticket] = request
	if to != nil {
		to.kept = append(to.kept, request)
	}
	switch {
	case r.phase == resuming:
	case to == nil:
		s.postToDirectory(request)
	case to.resent.Len() > 0:
		to.resend(request.messages[0].message(), request.messages[0].data, ticket)
	default:
		s.links.post(to.peer, to.address(ticket), message)
	}
}

// postToDirectory asks for no reply to a declaration, which is kept until its key is placed.
func (s *Store) postToDirectory(request *kept) {
	var address protocol.Address
	if request.uncommitted != nil {
		address.Ticket = request.ticket
	}
	s.links.post(s.links.primary(protocol.DirectoryPartition), address, request.messages[0].message())
}

// answered takes a reply to a kept request. It reports whether the reply is new.
func (s *Store) answered(request *kept, reply protocol.Message) (fresh bool) {
	if page, is := reply.(*protocol.Page); is && page.More {
		if request.repeated > 0 {
			request.repeated--
			return false
		}
		request.pages++
		return true
	}
	if c := request.channel; c != nil {
		c.kept = slices.DeleteFunc(c.kept, func(other *kept) bool { return other == request })
	}
	s.discard(request)
	if request.then != nil {
		request.then()
	}
	return true
}

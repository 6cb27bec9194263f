package quorum

import (
	"encoding/binary"
	"errors"
)

type commandKind byte

const (
	openSession commandKind = iota + 1
	receive                 // number, body: a session's message, or the end of it
	receivePart             // number, body: the beginning of a long message
	acknowledge             // number: the session has that many messages
	endSession              // body: the cause
	flush
	recruit
	release    // the first voters are in place
	takeOffice // number: tells this entry from the leader's earlier ones
)

// A command is one input of the replicated state. A log entry holds one or more.
type command struct {
	kind    commandKind
	session ID
	number  uint64
	body    []byte
}

func (c command) appendTo(entry []byte) []byte {
	entry = append(entry, byte(c.kind))
	for _, field := range []uint64{uint64(c.session), c.number, uint64(len(c.body))} {
		entry = binary.AppendUvarint(entry, field)
	}
	return append(entry, c.body...)
}

var errMalformedEntry = errors.New("an entry of the scheduler's log is malformed")

func parseCommands(entry []byte) (commands []command, err error) {
	for len(entry) > 0 {
		kind := commandKind(entry[0])
		entry = entry[1:]
		var fields [3]uint64
		for i := range fields {
			var used int
			if fields[i], used = binary.Uvarint(entry); used <= 0 {
				return nil, errMalformedEntry
			}
			entry = entry[used:]
		}
		length := fields[2]
		if length > uint64(len(entry)) {
			return nil, errMalformedEntry
		}
		commands = append(commands, command{kind, ID(fields[0]), fields[1], entry[:length]})
		entry = entry[length:]
	}
	return commands, nil
}

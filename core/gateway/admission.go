package gateway

import (
	"fmt"
	"time"

	"github.com/gradwire/gradwire/core/transport"
)

const (
	// MaxSessions bounds a gateway's connections.
	MaxSessions = 1024
	// Past assuredSessions it takes none while a third of the process's limit on open files is in use.
	assuredSessions = 16
	// idleAfter is how long a session may wait for a request before a new one can take its place.
	idleAfter = 5 * time.Second
)

// admit counts a session, or gives the reason to turn it away. It needs the mutex.
// A reader whose idle connection is ended only dials again, so those that are frozen or have nothing to ask keep nobody out.
func (g *Gateway) admit(session *Session) (refusal *NotHere) {
	if count := len(g.sessions); count >= MaxSessions || count >= assuredSessions && !transport.HasSpareDescriptors() {
		idlest := g.idlest(time.Now().Add(-idleAfter))
		if idlest == nil {
			return &NotHere{fmt.Sprintf("it is busy with %d connections from readers; it takes up to %d, "+
				"while two thirds of its limit on open files (ulimit -n) are free", count, MaxSessions)}
		}
		idlest.cancel()
		delete(g.sessions, idlest)
	}
	g.sessions[session] = struct{}{}
	return nil
}

// idlest is nil if no session has waited for a request since before a time.
func (g *Gateway) idlest(before time.Time) (found *Session) {
	earliest := before.Sub(started)
	for session := range g.sessions {
		if since := time.Duration(session.idleSince.Load()); since != 0 && since < earliest {
			found, earliest = session, since
		}
	}
	return found
}

// started is the origin of each session's idleSince. It lies in the past, so that none is zero.
var started = time.Now().Add(-time.Hour)

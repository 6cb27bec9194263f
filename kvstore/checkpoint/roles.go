package checkpoint

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strconv"
	"strings"
)

// The roles of a save's files. Weights or state whose names overflow one header are split into roles such as "state-2".
const (
	weightsRole  = "weights"
	stateRole    = "state"
	feedbackRole = "feedback"
	keysRole     = "keys"
	draftRole    = "manifest"
)

var namePattern = regexp.MustCompile(`^gradwire-([0-9a-f]{16})\.(keys\.jsonl|manifest\.tmp|(?:feedback|(?:weights|state)(?:-[0-9]+)?)\.safetensors)$`)

// stem begins the names of one save's files. Each save draws a new one, so it never writes to a file that a manifest names.
type stem uint64

// newStem is not 0, and is small enough for a message's number.
func newStem() stem { return stem(rand.Uint64()>>2 | 1<<62) }

func (s stem) mark() uint64 { return uint64(s) &^ (1 << 63) }

func (s stem) name(role string) string {
	extension := "safetensors"
	switch role {
	case keysRole:
		extension = "jsonl"
	case draftRole:
		extension = "tmp"
	}
	return fmt.Sprintf("gradwire-%016x.%s.%s", uint64(s), role, extension)
}

// splitName undoes name. The role is empty for a file that no save makes.
func splitName(name string) (stem, string) {
	found := namePattern.FindStringSubmatch(name)
	if found == nil {
		return 0, ""
	}
	number, _ := strconv.ParseUint(found[1], 16, 64)
	role, _, _ := strings.Cut(found[2], ".")
	return stem(number), role
}

// numbered is the role of one of a kind's files, counted from 1. more says whether others follow.
func numbered(kind string, number int, more bool) string {
	if number == 1 && !more {
		return kind
	}
	return kind + "-" + strconv.Itoa(number)
}

// kindOf undoes numbered.
func kindOf(role string) string {
	kind, _, _ := strings.Cut(role, "-")
	return kind
}

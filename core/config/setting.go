package config

import (
	"fmt"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

// A setting is a value as the user wrote it, with the name under which an error should report it.
type setting struct{ name, text string }

func (s setting) given() bool { return s.text != "" }

func (s setting) String() string { return fmt.Sprintf("%s=%q", s.name, s.text) }

// or prefers s. When neither is given, the result has the other's name.
func (s setting) or(other setting) setting {
	if s.given() {
		return s
	}
	return other
}

func (s setting) refuse(format string, arguments ...any) error {
	return status.Errorf(status.Config, "%v %s", s, fmt.Sprintf(format, arguments...))
}

// integer returns fallback for a setting that was not given.
func (s setting) integer(fallback, lowest, highest int) (int, error) {
	if !s.given() {
		return fallback, nil
	}
	value, err := strconv.Atoi(strings.TrimSpace(s.text))
	if err != nil || value < lowest || value > highest {
		return 0, s.refuse("is not valid; use a whole number from %d to %d", lowest, highest)
	}
	return value, nil
}

func numberArgument(name string, value int) setting {
	if value == Unset {
		return setting{name: name}
	}
	return setting{name, strconv.Itoa(value)}
}

// An environment looks up variables. An empty variable counts as unset.
type environment func(string) string

// first returns the first of the variables that is set, or else an empty setting named after the first.
func (env environment) first(names ...string) setting {
	for _, name := range names {
		if text := env(name); text != "" {
			return setting{name, text}
		}
	}
	if len(names) == 0 {
		return setting{}
	}
	return setting{name: names[0]}
}

// hint reads a count that only informs a guess, so a missing or malformed one is 0.
func (env environment) hint(names ...string) int {
	value, err := strconv.Atoi(strings.TrimSpace(env.first(names...).text))
	if err != nil {
		return 0
	}
	return value
}

// userFolder is gradwire's folder under an XDG base folder. The XDG specification ignores relative paths.
func (env environment) userFolder(variable, underHome, alternative string) (string, error) {
	if base := env(variable); filepath.IsAbs(base) {
		return filepath.Join(base, "gradwire"), nil
	}
	home := env.first("HOME")
	if !filepath.IsAbs(home.text) {
		return "", home.refuse("is not an absolute path; set it or %s, or set %s", variable, alternative)
	}
	return filepath.Join(home.text, underHome, "gradwire"), nil
}

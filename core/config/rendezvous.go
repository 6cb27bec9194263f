package config

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

const (
	maxPort = 65535
	// maxReadableName keeps a file's name, with its hash and a temporary suffix, under the usual 255 bytes.
	maxReadableName = 120
	rendezvousForms = "tcp://HOST:PORT or file:///SHARED/PATH"
)

func (c *Config) resolveRendezvous(arguments Arguments, launcher *launcher, env environment) (err error) {
	if given := (setting{"rendezvous", arguments.Rendezvous}).or(env.first("GRADWIRE_RENDEZVOUS")); given.given() {
		c.Rendezvous, err = parseRendezvous(given, arguments.Private && c.EmbedsScheduler)
		return err
	}
	if c.Alone() {
		return nil
	}
	if c.Rendezvous, err = launcher.meet(env); err != nil {
		return err
	}
	if c.Rendezvous != (Rendezvous{}) {
		c.TorchStore = torchStoreBeside(c.Rendezvous, env)
		return nil
	}
	remedy := "set rendezvous or GRADWIRE_RENDEZVOUS"
	if arguments.Private {
		remedy = "a private job ignores the environment, so set rendezvous"
	}
	cause := workersSetting(arguments, launcher, env).String()
	if c.NumWorkers == 1 {
		cause = fmt.Sprintf("%d dedicated server(s)", c.NumServers)
	}
	return status.Errorf(status.Config, "a job with %s has no place to meet; %s to %s, the same for every process",
		cause, remedy, rendezvousForms)
}

// parseRendezvous takes a path literally, with no URL decoding, so that Rendezvous.String is its inverse.
func parseRendezvous(s setting, anyPort bool) (Rendezvous, error) {
	if path, ok := strings.CutPrefix(s.text, "file://"); ok {
		if !filepath.IsAbs(path) || strings.HasSuffix(path, "/") {
			return Rendezvous{}, s.refuse("does not name a file by its absolute path; use file:///SHARED/PATH")
		}
		return Rendezvous{File: path}, nil
	}
	addresses, ok := strings.CutPrefix(s.text, "tcp://")
	if !ok {
		return Rendezvous{}, s.refuse("is not a rendezvous; use %s", rendezvousForms)
	}
	var parsed Rendezvous
	for text := range strings.SplitSeq(addresses, ",") {
		first := parsed.Address == ""
		address, err := parseAddress(s, text, anyPort && first)
		switch {
		case err != nil:
			return Rendezvous{}, err
		case first:
			parsed.Address = address
		default:
			parsed.Spares += "," + address
		}
	}
	return parsed, nil
}

func parseAddress(s setting, address string, anyPort bool) (string, error) {
	host, portText, err := net.SplitHostPort(address)
	if err != nil || !validHost(host) {
		return "", s.refuse("is not an address; use tcp://HOST:PORT, with an IPv6 address in brackets")
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return "", s.refuse("has a bad port; use a number from 1 to %d", maxPort)
	}
	if port == 0 && !anyPort {
		return "", s.refuse("has port 0, which the other processes cannot find; use a port from 1 to %d", maxPort)
	}
	return net.JoinHostPort(host, strconv.FormatUint(port, 10)), nil
}

func validHost(host string) bool {
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	return host != "" && !strings.ContainsFunc(host, func(r rune) bool { return !plainCharacter(r) })
}

func plainCharacter(r rune) bool {
	return r >= 'a' && r <= 'z' || r >= 'A' && r <= 'Z' || r >= '0' && r <= '9' || r == '.' || r == '-' || r == '_'
}

// jobFile names a file in the user's cache after a launcher's job, and makes its folder. The parts are users' text,
// so the name has a safe form of them for people, and a hash that keeps apart jobs whose safe forms are equal.
func jobFile(env environment, parts ...string) (Rendezvous, error) {
	base, err := env.userFolder("XDG_CACHE_HOME", ".cache", "GRADWIRE_RENDEZVOUS")
	if err != nil {
		return Rendezvous{}, err
	}
	folder := filepath.Join(base, "rendezvous")
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return Rendezvous{}, status.Errorf(status.Config,
			"cannot make a folder for the rendezvous file: %v; set GRADWIRE_RENDEZVOUS, or XDG_CACHE_HOME to a writable folder", err)
	}
	readable := strings.Map(func(r rune) rune {
		if plainCharacter(r) {
			return r
		}
		return '_'
	}, strings.TrimRight(strings.Join(parts, "-"), "-"))
	hash := sha256.Sum256([]byte(strings.Join(parts, "\x00")))
	name := fmt.Sprintf("%.*s-%x", maxReadableName, readable, hash[:8])
	return Rendezvous{File: filepath.Join(folder, name)}, nil
}

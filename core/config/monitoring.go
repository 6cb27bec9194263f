package config

import (
	"cmp"
	"errors"
	"io/fs"
	"net"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
)

const defaultSurveyTimeout = 5 * time.Second

// Metrics says where a process serves its metrics. The zero value is nowhere.
type Metrics struct {
	Host string
	// FirstPort is that of node 0, or 0 to let the system choose.
	FirstPort int
}

// Address is where the node with this ID serves them.
func (m Metrics) Address(node int) string {
	if m.FirstPort == 0 {
		node = 0
	}
	return net.JoinHostPort(m.Host, strconv.Itoa(m.FirstPort+node))
}

func (c *Config) resolveMonitoring(arguments Arguments, env environment) error {
	// A private job among an elastic job's workers would keep `launch --join` from finding the only job on the host.
	elastic, _ := Elastic(env)
	if isNested := arguments.Private && elastic; !c.Alone() && !isNested {
		c.JobsFolder = jobsFolder(env)
	}
	given := env.first("GRADWIRE_METRICS")
	if !given.given() {
		return nil
	}
	address := strings.TrimSpace(given.text)
	if !strings.Contains(address, ":") {
		address = ":" + address
	}
	name, portText, err := net.SplitHostPort(address)
	port, badPort := strconv.ParseUint(portText, 10, 16)
	name = cmp.Or(name, "127.0.0.1")
	if err != nil || badPort != nil || !validHost(name) {
		return given.refuse("is not an address; use PORT for loopback, or HOST:PORT, with a port from 0 to %d", maxPort)
	}
	c.Metrics = Metrics{name, int(port)}
	if c.Alone() && port != 0 {
		// Each rank's local store is node 0 of its own job, and must not take rank 0's port.
		c.Metrics.FirstPort += max(env.hint(detect(env, launchers).rank...), 0)
	}
	return nil
}

// jobsFolder is empty for a user with no home, whose jobs run all the same.
func jobsFolder(env environment) string {
	base, err := env.userFolder("XDG_CACHE_HOME", ".cache", "")
	if err != nil {
		return ""
	}
	return filepath.Join(base, "jobs")
}

// ResolveSurvey gives the settings of a process that looks at a job without joining it. It creates no file.
// The rendezvous and the token are empty unless the arguments or their own variables give them.
func ResolveSurvey(arguments Arguments, getenv func(string) string) (c Config, err error) {
	env := environment(getenv)
	c = Config{
		Token: cmp.Or(arguments.Token, env("GRADWIRE_TOKEN")), JobsFolder: jobsFolder(env),
		Timeout: defaultSurveyTimeout, PeerTimeout: defaultPeerTimeout,
	}
	if arguments.TimeoutSeconds != Unset {
		if c.Timeout, err = parseSeconds(setting{"timeout", strconv.FormatFloat(arguments.TimeoutSeconds, 'g', -1, 64)}, 0); err != nil {
			return c, err
		}
	}
	if given := (setting{"rendezvous", arguments.Rendezvous}).or(env.first("GRADWIRE_RENDEZVOUS")); given.given() {
		c.Rendezvous, err = parseRendezvous(given, false)
	}
	return c, err
}

// DefaultToken is the token of the user's token file, or empty if there is none.
func DefaultToken(getenv func(string) string) (string, error) {
	path, err := tokenPath(getenv)
	if err != nil {
		return "", err
	}
	token, err := readToken(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", status.Errorf(status.Config, "cannot use the token file %q: %v; or set GRADWIRE_TOKEN", path, err)
	}
	return token, nil
}

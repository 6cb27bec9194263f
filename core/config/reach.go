package config

import (
	"net"
	"path/filepath"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
)

// temporaryFolders are private to a host, unless a network file system is mounted in one.
var temporaryFolders = []string{"/tmp/", "/var/tmp/", "/dev/shm/", "/run/user/"}

// spreadBy returns the size variable of the launcher that has put this job on several hosts, if one has. It leads
// to a refusal, so unlike spansHosts it never guesses: a rank of a launcher may run a local job of its own.
func spreadBy(arguments Arguments, numbering *launcher, env environment) (size setting, spread bool) {
	if !numbering.outer || arguments.NumWorkers != Unset && arguments.Rendezvous != "" {
		return setting{}, false
	}
	candidates := outerLaunchers
	if env.hint("LOCAL_WORLD_SIZE") == 0 {
		// RANK and WORLD_SIZE, if set, were copied from the real launcher's variables.
		candidates = clusterLaunchers
	}
	placing := detect(env, candidates)
	sameJob := env.hint(placing.workers...) == env.hint(numbering.workers...)
	return env.first(placing.workers...), sameJob && placing.spans(env)
}

// refuseIfLocal fails for a rendezvous that only one host can use.
func (r Rendezvous) refuseIfLocal(size setting) error {
	what := "a file in a node-local temporary folder"
	if name, _, _ := net.SplitHostPort(r.Address); isLoopback(name) {
		what = "a loopback address"
	} else if !inLocalTemporaryFolder(r.File) {
		return nil
	}
	return status.Errorf(status.Config, "the rendezvous %v is %s, which works on one host only, but the launcher has spread "+
		"this job (%v) over several; set GRADWIRE_RENDEZVOUS to tcp://HOST:PORT, with an address of the scheduler's host "+
		"that the others can reach, or to file:///SHARED/PATH in a folder that every host mounts", r, what, size)
}

func inLocalTemporaryFolder(path string) bool {
	if path == "" {
		return false
	}
	folder := filepath.Dir(path)
	if target, err := filepath.EvalSymlinks(folder); err == nil {
		folder = target
	}
	under := func(temporary string) bool { return strings.HasPrefix(folder+"/", temporary) }
	return slices.ContainsFunc(temporaryFolders, under) && !host.OnNetworkFileSystem(path)
}

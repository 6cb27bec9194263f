package survey

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/host"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
)

const (
	recordSuffix   = ".json"
	maxRecordBytes = 64 << 10
)

// A record lets a user's other processes find a job. It holds the token, so only that user can read it.
// Its scheduler keeps it locked, which tells it from the record of one that was killed.
type record struct {
	Rendezvous config.Rendezvous `json:"rendezvous"`
	Token      string            `json:"token"`
	HostID     string            `json:"host_id"`
	PID        int               `json:"pid"`
	Workers    int               `json:"workers"`
	Servers    int               `json:"servers"`
	Started    time.Time         `json:"started"`
	Private    bool              `json:"private"`
}

func (r record) String() string {
	return fmt.Sprintf("%v (%d workers and %d servers, scheduler pid %d, started %s)",
		r.Rendezvous, r.Workers, r.Servers, r.PID, r.Started.Local().Format(time.DateTime))
}

// hostFolder keeps hosts that share a home apart, since locks may not cross them.
func hostFolder(jobsFolder string) string {
	return filepath.Join(jobsFolder, url.PathEscape(host.Name()))
}

// Record notes that this process runs the scheduler of the job that settings describe, until withdraw is called.
func Record(settings config.Config) (withdraw func(), err error) {
	if settings.JobsFolder == "" {
		return nil, errors.New("neither HOME nor XDG_CACHE_HOME is an absolute path")
	}
	folder := hostFolder(settings.JobsFolder)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return nil, err
	}
	sweep(folder)
	// It gets its name only once it is locked and whole, so nobody takes it for stale.
	draft, err := os.CreateTemp(folder, ".draft-*")
	if err != nil {
		return nil, err
	}
	closeFile := forkguard.Track(draft)
	path := filepath.Join(folder, rand.Text()+recordSuffix)
	content := record{settings.Rendezvous, settings.Token, host.ID(), os.Getpid(), settings.NumWorkers, settings.NumServers, time.Now(), settings.Private}
	err = syscall.Flock(int(draft.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
	if err == nil {
		err = json.NewEncoder(draft).Encode(content)
	}
	if err == nil {
		err = os.Rename(draft.Name(), path)
	}
	if err != nil {
		_ = os.Remove(draft.Name())
		closeFile()
		return nil, err
	}
	return func() {
		_ = os.Remove(path)
		closeFile()
	}, nil
}

// sweep removes a folder's stale records, and returns the others, oldest first.
func sweep(folder string) (live []record) {
	entries, _ := os.ReadDir(folder)
	for _, entry := range entries {
		if entry.Type().IsRegular() && strings.HasSuffix(entry.Name(), recordSuffix) {
			if found, ok := readLive(filepath.Join(folder, entry.Name())); ok {
				live = append(live, found)
			}
		}
	}
	slices.SortFunc(live, func(a, b record) int { return a.Started.Compare(b.Started) })
	return live
}

func readLive(path string) (found record, ok bool) {
	file, err := os.Open(path)
	if err != nil {
		return found, false
	}
	defer func() { _ = file.Close() }()
	if syscall.Flock(int(file.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) == nil {
		_ = os.Remove(path)
		return found, false
	}
	info, err := file.Stat()
	if err != nil || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return found, false
	}
	return found, json.NewDecoder(io.LimitReader(file, maxRecordBytes)).Decode(&found) == nil
}

// localJobs leaves out those of other network namespaces, where the same address means something else.
func localJobs(jobsFolder string) []record {
	if jobsFolder == "" {
		return nil
	}
	here := host.ID()
	seen := map[config.Rendezvous]bool{} // each voter of a replicated scheduler has a record
	return slices.DeleteFunc(sweep(hostFolder(jobsFolder)), func(job record) bool {
		skipped := job.HostID != here || seen[job.Rendezvous]
		seen[job.Rendezvous] = seen[job.Rendezvous] || !skipped
		return skipped
	})
}

// withoutPrivateTwins leaves out the job that a torch process group has made for itself, beside the one with its program's stores.
func withoutPrivateTwins(jobs []record) []record {
	return slices.DeleteFunc(slices.Clone(jobs), func(job record) bool {
		return job.Private && slices.ContainsFunc(jobs, func(other record) bool { return other.PID == job.PID && !other.Private })
	})
}

// Location is what a process needs to reach a job.
type Location struct {
	Rendezvous string `json:"rendezvous"`
	Token      string `json:"token"`
}

// Locate finds the job that Take would survey.
func Locate(arguments config.Arguments, getenv func(string) string) (Location, error) {
	settings, err := config.ResolveSurvey(arguments, getenv)
	if err == nil {
		err = Find(&settings, getenv)
	}
	return Location{settings.Rendezvous.String(), settings.Token}, err
}

// Find fills in the rendezvous and the token, where the caller gave none.
func Find(settings *config.Config, getenv func(string) string) (err error) {
	given := settings.Rendezvous != config.Rendezvous{}
	if given && settings.Token != "" {
		return nil
	}
	jobs := slices.DeleteFunc(localJobs(settings.JobsFolder), func(job record) bool { return given && job.Rendezvous != settings.Rendezvous })
	if settings.Reads {
		jobs = withoutPrivateTwins(jobs)
	}
	switch {
	case given && len(jobs) == 0:
		settings.Token, err = config.DefaultToken(getenv)
		return err
	case len(jobs) == 0:
		return status.Errorf(status.Config, "found no running job of this user whose scheduler is on this host (a job of one process "+
			"listens only under `gradwire launch`, or with GRADWIRE_RENDEZVOUS set); for a job elsewhere, give its rendezvous, and its token in GRADWIRE_TOKEN")
	case len(jobs) > 1:
		var list strings.Builder
		for _, job := range jobs {
			fmt.Fprintf(&list, "\n  %v", job)
		}
		return status.Errorf(status.Config, "%d jobs are running on this host; choose one by its rendezvous:%s", len(jobs), &list)
	}
	settings.Rendezvous = jobs[0].Rendezvous
	settings.Token = cmp.Or(settings.Token, jobs[0].Token)
	return nil
}

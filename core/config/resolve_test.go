package config

import (
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
)

func unset() Arguments {
	return Arguments{Rank: Unset, NumWorkers: Unset, NumServers: Unset, TimeoutSeconds: Unset}
}

// resolve reads variables from words of the form NAME=VALUE. edit, if not nil, gives the arguments.
func resolve(home, variables string, edit func(*Arguments)) (Config, error) {
	env := map[string]string{"HOME": home}
	for word := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(word, "=")
		env[name] = value
	}
	arguments := unset()
	if edit != nil {
		edit(&arguments)
	}
	return Resolve(arguments, func(name string) string { return env[name] })
}

const (
	pair        = "GRADWIRE_RANK=1 GRADWIRE_NUM_WORKERS=2 "
	meet        = "GRADWIRE_RENDEZVOUS=tcp://head:7000 "
	dmlcJob     = "DMLC_NUM_WORKER=3 DMLC_NUM_SERVER=2 DMLC_PS_ROOT_URI=head DMLC_PS_ROOT_PORT=9091 "
	torchrunJob = "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500 "
	openMPIJob  = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=run@1 "
	slurmJob    = "SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_NNODES=2 "
)

// sharedHome stands in for a home folder that every host mounts.
func sharedHome(t *testing.T) string {
	usual := temporaryFolders
	temporaryFolders = nil
	t.Cleanup(func() { temporaryFolders = usual })
	return t.TempDir()
}

func role(r Role) func(*Arguments) { return func(a *Arguments) { a.Role = r } }

func TestLaunchers(t *testing.T) {
	type place struct {
		rank, workers, servers      int
		embedsScheduler, spansHosts bool
	}
	for _, test := range []struct {
		name, variables string
		edit            func(*Arguments)
		want            place
		meets           string // an address, or the start of a file's name
	}{
		{"nothing", "", nil, place{0, 1, 0, true, false}, ""},
		{"native", pair + meet, nil, place{1, 2, 0, false, false}, "head:7000"},
		{"IPv6", pair + "GRADWIRE_RENDEZVOUS=tcp://[::1]:080", nil, place{1, 2, 0, false, false}, "[::1]:80"},
		{"file", pair + "GRADWIRE_RENDEZVOUS=file:///shared/a%20b", nil, place{1, 2, 0, false, false}, "a%20b"},
		{"arguments first", pair + meet, func(a *Arguments) { a.Rank, a.NumWorkers, a.Rendezvous = 0, 9, "tcp://other:1" },
			place{0, 9, 0, true, false}, "other:1"},
		{"private", slurmJob + meet + "GRADWIRE_NUM_SERVERS=3", func(a *Arguments) {
			a.Private, a.Rank, a.NumWorkers, a.Rendezvous = true, 0, 2, "tcp://127.0.0.1:0"
		}, place{0, 2, 0, true, false}, "127.0.0.1:0"},
		{"DMLC worker", dmlcJob + "DMLC_WORKER_ID=0", nil, place{0, 3, 2, false, false}, "head:9091"},
		{"DMLC worker without a rank", dmlcJob, nil, place{Unset, 3, 2, false, false}, "head:9091"},
		{"DMLC server", dmlcJob + "DMLC_WORKER_ID=2", role(Server), place{Unset, 3, 2, false, false}, "head:9091"},
		{"DMLC scheduler", dmlcJob, role(Scheduler), place{0, 3, 2, true, false}, "head:9091"},
		{"torchrun on one host", torchrunJob, nil, place{1, 2, 0, false, false}, "torchrun-29500"},
		{"torchrun on two hosts", torchrunJob + "LOCAL_WORLD_SIZE=1", nil, place{1, 2, 0, false, true}, "head:29501"},
		{"torchrun with servers", torchrunJob + meet + "GRADWIRE_NUM_SERVERS=1", nil, place{1, 2, 1, false, false}, "head:7000"},
		{"by hand on one host", "RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=5", nil, place{0, 2, 0, true, false}, "torchrun-5"},
		{"by hand on two hosts", "RANK=0 WORLD_SIZE=2 MASTER_ADDR=[fd00::1] MASTER_PORT=5", nil, place{0, 2, 0, true, true}, "[fd00::1]:6"},
		{"Open MPI", openMPIJob + "OMPI_COMM_WORLD_LOCAL_SIZE=2", nil, place{2, 4, 0, false, true}, "mpi-run_1"},
		{"MPICH", "PMI_RANK=1 PMI_SIZE=2 PMI_KVSNAME=kvs MPI_LOCALNRANKS=2", nil, place{1, 2, 0, false, false}, "pmi-kvs"},
		{"PMI in Slurm", slurmJob + "PMI_RANK=5 PMI_SIZE=8", nil, place{5, 8, 0, false, true}, "slurm-77-0"},
		{"a worker beside serving ranks", openMPIJob + "GRADWIRE_SERVER_RANKS=0,3", nil, place{1, 2, 2, false, false}, "mpi-run_1"},
		{"the first serving rank", slurmJob + "GRADWIRE_SERVER_RANKS=7,5-6", role(Server), place{0, 5, 3, true, true}, "slurm-77-0"},
		{"another serving rank", slurmJob + "GRADWIRE_SERVER_RANKS=4-7", role(Server), place{1, 4, 4, false, true}, "slurm-77-0"},
		{"torchrun's rank 0 serves", torchrunJob + "LOCAL_WORLD_SIZE=1 GRADWIRE_SERVER_RANKS=0", nil, place{0, 1, 1, false, true}, "head:29501"},
		{"torchrun's rank 1 serves", torchrunJob + "LOCAL_WORLD_SIZE=1 GRADWIRE_SERVER_RANKS=1", role(Server),
			place{0, 1, 1, true, true}, "torchrun-29500"},
		{"a local job inside a rank", slurmJob, func(a *Arguments) { a.Rank, a.NumWorkers, a.Rendezvous = 1, 2, "tcp://localhost:1" },
			place{1, 2, 0, false, true}, "localhost:1"},
		{"hosts that are only a guess", "RANK=1 WORLD_SIZE=2 MASTER_ADDR=head GRADWIRE_RENDEZVOUS=tcp://localhost:1", nil,
			place{1, 2, 0, false, true}, "localhost:1"},
		{"srun", slurmJob + "SLURM_STEP_NUM_TASKS=6", nil, place{5, 6, 0, false, true}, "slurm-77-0"},
		{"batch script", slurmJob + "SLURM_STEP_ID=", nil, place{0, 1, 0, true, false}, ""},
		{"salloc", slurmJob + "SLURM_STEP_ID=4294967290", nil, place{0, 1, 0, true, false}, ""},
		{"torchrun in srun", slurmJob + torchrunJob, nil, place{1, 2, 0, false, false}, "torchrun-29500"},
	} {
		t.Run(test.name, func(t *testing.T) {
			c, err := resolve(sharedHome(t), test.variables+" GRADWIRE_TOKEN=t", test.edit)
			if got := (place{c.Rank, c.NumWorkers, c.NumServers, c.EmbedsScheduler, c.SpansHosts}); err != nil || got != test.want {
				t.Fatalf("got %+v and %v, want %+v", got, err, test.want)
			}
			inFile := test.meets != "" && strings.HasPrefix(filepath.Base(c.Rendezvous.File), test.meets)
			if !inFile && c.Rendezvous != (Rendezvous{Address: test.meets}) {
				t.Errorf("it meets at %v, want %s", c.Rendezvous, test.meets)
			}
		})
	}
}

func TestMistakesAreNamedAndLeaveNoFile(t *testing.T) {
	for _, test := range []struct {
		variables string
		edit      func(*Arguments)
		want      string
	}{
		{"GRADWIRE_NUM_WORKERS=two", nil, `GRADWIRE_NUM_WORKERS="two"`},
		{"WORLD_SIZE=0", nil, `WORLD_SIZE="0"`},
		{"GRADWIRE_NUM_SERVERS=-1", nil, "GRADWIRE_NUM_SERVERS"},
		{"GRADWIRE_NUM_WORKERS=65536 GRADWIRE_NUM_SERVERS=1", nil, "too many nodes"},
		{torchrunJob + "RANK=2", nil, "raise WORLD_SIZE"},
		{torchrunJob + "GRADWIRE_RANK=1", nil, "raise GRADWIRE_NUM_WORKERS"}, // families do not mix
		{"WORLD_SIZE=2", nil, "RANK is not"},
		{pair, nil, "no place to meet"},
		{pair + "GRADWIRE_RENDEZVOUS=head:7000", nil, "tcp://HOST:PORT"},
		{pair + "GRADWIRE_RENDEZVOUS=tcp://::1:7000", nil, "brackets"},
		{pair + "GRADWIRE_RENDEZVOUS=tcp://head:70000", nil, "bad port"},
		{pair + "GRADWIRE_RENDEZVOUS=tcp://head:0", nil, "port 0"},
		{pair + "GRADWIRE_RENDEZVOUS=file://relative", nil, "absolute"},
		{dmlcJob + "DMLC_PS_ROOT_PORT=", nil, "set DMLC_PS_ROOT_PORT"},
		{dmlcJob + "DMLC_PS_ROOT_URI=a;b", nil, "DMLC_PS_ROOT_URI"},
		{torchrunJob + "LOCAL_WORLD_SIZE=1 MASTER_PORT=65535", nil, "MASTER_PORT"},
		{torchrunJob + "HOME=", nil, "XDG_CACHE_HOME"},
		{torchrunJob + "GRADWIRE_TIMEOUT=0", nil, "GRADWIRE_TIMEOUT"},
		{torchrunJob + "GRADWIRE_PEER_TIMEOUT=inf", nil, "GRADWIRE_PEER_TIMEOUT"},
		{torchrunJob + "GRADWIRE_THREADS=0", nil, "from 1 to 64"},
		{torchrunJob + "GRADWIRE_THREADS=65", nil, "GRADWIRE_THREADS"},
		{torchrunJob + "GRADWIRE_TRANSPORT=udp", nil, "auto or tcp"},
		{torchrunJob + "GRADWIRE_ENCRYPTION=0", nil, "auto, always or off"},
		{torchrunJob + "GRADWIRE_LOG=loud", nil, "GRADWIRE_LOG"},
		{"", func(a *Arguments) { a.TimeoutSeconds = math.NaN() }, `timeout="NaN"`},
		{"", func(a *Arguments) { a.Private, a.NumWorkers = true, 2 }, "needs a rank"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=0,,2", nil, `has ""`},
		{slurmJob + "GRADWIRE_SERVER_RANKS=-1", nil, `has "-1"`},
		{slurmJob + "GRADWIRE_SERVER_RANKS=3-1", nil, "rising range"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=6-8", nil, "names rank 8, but the launcher started ranks 0 to 7"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=0-2,1", nil, "rank 1 twice"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=0-7", nil, "no rank to train"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=5", nil, "rank 5 a server"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=0", role(Server), "rank 5 a worker"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=0", role(Scheduler), "do not run another"},
		{slurmJob + "GRADWIRE_SERVER_RANKS=0 GRADWIRE_NUM_SERVERS=2", nil, `GRADWIRE_NUM_SERVERS="2" disagrees`},
		{slurmJob + "GRADWIRE_SERVER_RANKS=0", func(a *Arguments) { a.Rank = 5 }, "which makes it 4"},
		{pair + meet + "GRADWIRE_SERVER_RANKS=0", nil, "gradwire launch -s"},
		{slurmJob + "GRADWIRE_RENDEZVOUS=tcp://127.0.1.1:7000", nil, "tcp://127.0.1.1:7000 is a loopback address"},
		{slurmJob + "RANK=5 WORLD_SIZE=8 GRADWIRE_RENDEZVOUS=tcp://[::1]:7000", nil, "is a loopback address"},
		{torchrunJob + "LOCAL_WORLD_SIZE=1 GRADWIRE_RENDEZVOUS=file:///tmp/job", nil, "file:///tmp/job is a file in a node-local"},
		{"", role("driver"), "not a role"},
		{meet, role(Server), "GRADWIRE_NUM_SERVERS"},
		{dmlcJob, func(a *Arguments) { a.Role, a.Rank = Server, 2 }, "raise num_servers"},
		{dmlcJob, func(a *Arguments) { a.Role, a.Rank = Scheduler, 1 }, "only scheduler"},
	} {
		home := t.TempDir()
		_, err := resolve(home, test.variables, test.edit)
		if status.CodeOf(err) != status.Config || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want %q", test.variables, err, test.want)
		}
		if left, _ := os.ReadDir(home); len(left) > 0 {
			t.Errorf("%s left %v", test.variables, left)
		}
	}
}

func TestTuning(t *testing.T) {
	alone := Config{Role: Worker, NumWorkers: 1, EmbedsScheduler: true}
	defaults, tuned := alone, alone
	defaults.Transport, defaults.Timeout, defaults.PeerTimeout, defaults.LogLevel = Auto, 30*time.Minute, 30*time.Second, slog.LevelWarn
	tuned.Transport, tuned.Timeout, tuned.PeerTimeout, tuned.LogLevel = TCP, longestTimeout, 500*time.Millisecond, slog.LevelDebug
	tuned.Interface, tuned.Encryption = "eth1", EncryptNothing
	for variables, want := range map[string]Config{
		"HOME=":                    defaults,
		"GRADWIRE_ENCRYPTION=auto": defaults,
		"GRADWIRE_ENCRYPTION=Off GRADWIRE_TRANSPORT=TCP GRADWIRE_TIMEOUT=1e300 GRADWIRE_PEER_TIMEOUT=0.5 GRADWIRE_LOG=debug GRADWIRE_INTERFACE=eth1": tuned,
	} {
		if got, err := resolve(t.TempDir(), variables, nil); err != nil || got != want {
			t.Errorf("%s: got %+v and %v, want %+v", variables, got, err, want)
		}
	}
}

func TestEachJobHasAFileOfItsOwnThatItsRanksShare(t *testing.T) {
	home := sharedHome(t)
	seen := map[string]bool{}
	for _, job := range []string{
		torchrunJob, torchrunJob + "MASTER_PORT=29501", torchrunJob + "TORCHELASTIC_RESTART_COUNT=1",
		torchrunJob + "TORCHELASTIC_RUN_ID=../a", torchrunJob + "TORCHELASTIC_RUN_ID=..:a",
		torchrunJob + "TORCHELASTIC_RUN_ID=" + strings.Repeat("x", 500),
		openMPIJob, slurmJob, slurmJob + "SLURM_STEP_ID=1", slurmJob + "SLURM_RESTART_COUNT=1",
	} {
		first, _ := resolve(home, job, func(a *Arguments) { a.Rank = 0 })
		other, err := resolve(home, job, nil)
		file := other.Rendezvous.File
		if err != nil || file != first.Rendezvous.File || seen[file] || filepath.Dir(file) != filepath.Join(home, ".cache/gradwire/rendezvous") {
			t.Fatalf("%s: %v and %v: %v", job, first.Rendezvous, other.Rendezvous, err)
		}
		if err := os.WriteFile(file, nil, 0o600); err != nil {
			t.Error(err)
		}
		seen[file] = true
	}
}

package config

import (
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/status"
)

// A launcher is one family of variables. Launchers nest, as in "srun torchrun", and the outer one's variables
// are inherited, so a rank and a size are never taken from different families.
type launcher struct {
	// Each lists a value's variables, the preferred one first.
	rank, workers, servers, networkInterface []string

	// active, when not nil, must also hold for the family to count as set.
	active func(environment) bool
	// rendezvous returns the zero value when the variables name no place to meet.
	rendezvous func(environment) (Rendezvous, error)
	spansHosts func(environment) bool
}

var (
	native = &launcher{rank: []string{"GRADWIRE_RANK"}, workers: []string{"GRADWIRE_NUM_WORKERS"}}
	dmlc   = &launcher{
		rank: []string{"DMLC_WORKER_ID"}, workers: []string{"DMLC_NUM_WORKER"}, servers: []string{"DMLC_NUM_SERVER"},
		networkInterface: []string{"DMLC_INTERFACE"}, rendezvous: dmlcRendezvous,
	}
	torchrun = &launcher{
		rank: []string{"RANK"}, workers: []string{"WORLD_SIZE"},
		rendezvous: torchrunRendezvous, spansHosts: torchrunSpansHosts,
	}
	openMPI = &launcher{
		rank: []string{"OMPI_COMM_WORLD_RANK"}, workers: []string{"OMPI_COMM_WORLD_SIZE"},
		rendezvous: openMPIRendezvous, spansHosts: openMPISpansHosts,
	}
	pmi = &launcher{
		rank: []string{"PMI_RANK"}, workers: []string{"PMI_SIZE"},
		rendezvous: pmiRendezvous, spansHosts: pmiSpansHosts,
	}
	slurm = &launcher{
		rank: []string{"SLURM_PROCID"}, workers: []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
		active: inSlurmStep, rendezvous: slurmRendezvous, spansHosts: slurmSpansHosts,
	}

	launchers = []*launcher{native, dmlc, torchrun, openMPI, pmi, slurm}
	// outerLaunchers number their processes from 0, and know nothing of roles.
	outerLaunchers = []*launcher{torchrun, openMPI, pmi, slurm}
)

// detect returns the first candidate that is set. With none, it is gradwire's own, so that errors name its variables.
func detect(env environment, candidates []*launcher) *launcher {
	for _, candidate := range candidates {
		set := env.first(candidate.rank...).or(env.first(candidate.workers...)).or(env.first(candidate.servers...)).given()
		if set && (candidate.active == nil || candidate.active(env)) {
			return candidate
		}
	}
	return native
}

// spansHosts asks the innermost launcher that knows of hosts, even if another family gave the rank.
func spansHosts(env environment) bool {
	launcher := detect(env, outerLaunchers)
	return launcher.spansHosts != nil && launcher.spansHosts(env)
}

func dmlcRendezvous(env environment) (Rendezvous, error) {
	host, port := env.first("DMLC_PS_ROOT_URI"), env.first("DMLC_PS_ROOT_PORT")
	if !host.given() && !port.given() {
		return Rendezvous{}, nil
	}
	return launcherAddress(host, port, 0)
}

func torchrunSpansHosts(env environment) bool {
	master, local, world := env("MASTER_ADDR"), env.hint("LOCAL_WORLD_SIZE"), env.hint("WORLD_SIZE")
	if isLoopback(master) || local == world {
		return false
	}
	// Launchers that imitate torchrun often omit LOCAL_WORLD_SIZE. Their outside address is then the evidence.
	return local > 0 || master != ""
}

func isLoopback(host string) bool {
	address, err := netip.ParseAddr(unbracket(host))
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

func torchrunRendezvous(env environment) (Rendezvous, error) {
	port := env.first("MASTER_PORT")
	if !port.given() {
		return Rendezvous{}, nil
	}
	if torchrunSpansHosts(env) {
		if serving, err := parseRanks(env.first(serverRanksVariable), MaxNodes); err == nil && serving[0] != 0 {
			// torchrun gives the address of rank 0's host alone, and the scheduler may be on another.
			return jobFile(env, "torchrun", port.text, env("TORCHELASTIC_RUN_ID"), env("TORCHELASTIC_RESTART_COUNT"), env("MASTER_ADDR"))
		}
		// torch's store holds MASTER_PORT itself.
		return launcherAddress(env.first("MASTER_ADDR"), port, 1)
	}
	if _, err := port.integer(0, 0, maxPort); err != nil {
		return Rendezvous{}, err
	}
	if !isLoopback(env("MASTER_ADDR")) && env.hint("LOCAL_WORLD_SIZE") == 0 {
		return Rendezvous{}, nil
	}
	// Hosts that share a home folder all default to one port and one run ID, so the name includes the host's.
	host, err := os.Hostname()
	if err != nil {
		return Rendezvous{}, status.Errorf(status.Config, "cannot read this host's name: %v; set GRADWIRE_RENDEZVOUS", err)
	}
	return jobFile(env, "torchrun", port.text, env("TORCHELASTIC_RUN_ID"), env("TORCHELASTIC_RESTART_COUNT"), host)
}

func openMPISpansHosts(env environment) bool {
	local := env.hint("OMPI_COMM_WORLD_LOCAL_SIZE")
	return local > 0 && local < env.hint("OMPI_COMM_WORLD_SIZE")
}

// openMPIRendezvous leaves Slurm's step out of the name: ranks on mpirun's own host run outside that step.
func openMPIRendezvous(env environment) (Rendezvous, error) {
	job := env.first("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
	if !job.given() {
		return Rendezvous{}, nil
	}
	return jobFile(env, "mpi", job.text)
}

func pmiSpansHosts(env environment) bool {
	if local := env.hint("MPI_LOCALNRANKS"); local > 0 {
		return local < env.hint("PMI_SIZE")
	}
	return inSlurmStep(env) && slurmSpansHosts(env)
}

func pmiRendezvous(env environment) (Rendezvous, error) {
	if job := env.first("PMI_JOBID", "PMI_KVSNAME"); job.given() {
		return jobFile(env, "pmi", job.text, env("SLURM_RESTART_COUNT"))
	}
	if inSlurmStep(env) {
		return slurmRendezvous(env)
	}
	return Rendezvous{}, nil
}

// firstReservedSlurmStep begins the step IDs of batch scripts and of salloc's shell.
const firstReservedSlurmStep = 0xfffffff0

func slurmStep(env environment) string { return env.first("SLURM_STEP_ID", "SLURM_STEPID").text }

// inSlurmStep tells a task of srun from a batch script, which sees SLURM_NTASKS too but runs only once.
func inSlurmStep(env environment) bool {
	step, err := strconv.ParseUint(slurmStep(env), 10, 32)
	return err == nil && step < firstReservedSlurmStep
}

func slurmSpansHosts(env environment) bool {
	return env.hint("SLURM_STEP_NUM_NODES", "SLURM_NNODES") > 1
}

func slurmRendezvous(env environment) (Rendezvous, error) {
	job := env.first("SLURM_JOB_ID", "SLURM_JOBID")
	if !job.given() {
		return Rendezvous{}, nil
	}
	return jobFile(env, "slurm", job.text, slurmStep(env), env("SLURM_RESTART_COUNT"))
}

// launcherAddress joins a launcher's host with the port that lies offset above its own.
func launcherAddress(host, port setting, offset int) (Rendezvous, error) {
	name := unbracket(host.text)
	if !validHost(name) {
		return Rendezvous{}, host.refuse("is not a host; use a name or an IP address, or set GRADWIRE_RENDEZVOUS")
	}
	if !port.given() {
		return Rendezvous{}, host.refuse("needs a port; set %s too", port.name)
	}
	number, err := port.integer(0, 1, maxPort-offset)
	if err != nil {
		return Rendezvous{}, err
	}
	return Rendezvous{Address: net.JoinHostPort(name, strconv.Itoa(number+offset))}, nil
}

func unbracket(host string) string {
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		return host[1 : len(host)-1]
	}
	return host
}

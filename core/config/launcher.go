package config

import (
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

// A launcher is one family of variables. Launchers nest, as in "srun torchrun", and the outer one's variables
// are inherited, so a rank and a size come from different families only where borrowRank finds that they agree.
type launcher struct {
	// Each lists a value's variables, the preferred one first.
	rank, workers, servers, networkInterface []string
	// signature lists variables that show that the launcher really ran. Images and scripts preset only ranks and sizes.
	signature []string
	// outer is true if it numbers its processes from 0, and knows nothing of roles.
	outer bool
	// omitsSize is true if it may give a rank and no size.
	omitsSize bool

	// active, when not nil, must also hold for the family to count as set.
	active func(environment) bool
	// rendezvous returns the zero value when the variables name no place to meet.
	rendezvous func(environment) (Rendezvous, error)
	spansHosts func(environment) bool
}

var (
	native = &launcher{
		rank: []string{"GRADWIRE_RANK"}, workers: []string{"GRADWIRE_NUM_WORKERS"}, signature: []string{"TORCHELASTIC_RUN_ID"},
	}
	dmlc = &launcher{
		rank: []string{"DMLC_WORKER_ID"}, workers: []string{"DMLC_NUM_WORKER"}, servers: []string{"DMLC_NUM_SERVER"},
		networkInterface: []string{"DMLC_INTERFACE"}, rendezvous: dmlcRendezvous,
	}
	torchrun = &launcher{
		rank: []string{"RANK"}, workers: []string{"WORLD_SIZE"}, signature: []string{"TORCHELASTIC_RUN_ID"}, outer: true,
		rendezvous: torchrunRendezvous, spansHosts: torchrunSpansHosts,
	}
	horovod = &launcher{
		rank: []string{"HOROVOD_RANK"}, workers: []string{"HOROVOD_SIZE"}, signature: []string{"HOROVOD_GLOO_RENDEZVOUS_PORT"},
		outer: true, rendezvous: horovodRendezvous, spansHosts: fewerHere("HOROVOD_LOCAL_SIZE", "HOROVOD_SIZE"),
	}
	// Slurm's step is no part of its file's name, since ranks on mpirun's own host run outside that step.
	openMPI = &launcher{
		rank: []string{"OMPI_COMM_WORLD_RANK"}, workers: []string{"OMPI_COMM_WORLD_SIZE"},
		signature: []string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}, outer: true,
		rendezvous: namedBy("mpi", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
		spansHosts: fewerHere("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
	}
	mvapich = &launcher{
		rank: []string{"MV2_COMM_WORLD_RANK"}, workers: []string{"MV2_COMM_WORLD_SIZE"},
		signature: []string{"MPIRUN_ID", "MPI_LOCALNRANKS"}, outer: true,
		rendezvous: mvapichRendezvous, spansHosts: fewerHere("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
	}
	// Hydra's -pmi-port sets PMI_ID and no size.
	pmi = &launcher{
		rank: []string{"PMI_RANK", "PMI_ID"}, workers: []string{"PMI_SIZE"}, signature: []string{"MPI_LOCALNRANKS", "PALS_APID"},
		outer: true, omitsSize: true, active: isPMIProcess, rendezvous: pmiRendezvous, spansHosts: pmiSpansHosts,
	}
	pals = &launcher{
		rank: []string{"PALS_RANKID"}, outer: true, omitsSize: true, active: isPALSProcess,
		rendezvous: namedBy("pals", "PALS_APID"), spansHosts: fewerHere("PALS_LOCAL_SIZE", "WORLD_SIZE", "GRADWIRE_NUM_WORKERS"),
	}
	pmix = &launcher{
		rank: []string{"PMIX_RANK"}, outer: true, omitsSize: true, active: isPMIxProcess,
		rendezvous: namedBy("pmix", "PMIX_NAMESPACE"),
	}
	slurm = &launcher{
		rank: []string{"SLURM_PROCID"}, workers: []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}, outer: true,
		active: isSlurmTask, rendezvous: slurmRendezvous, spansHosts: slurmSpansHosts,
	}
	// This is bpslaunch with no DMLC variables, and so on one host.
	bytePS = &launcher{rank: []string{"BYTEPS_LOCAL_RANK"}, workers: []string{"BYTEPS_LOCAL_SIZE"}}

	// clusterLaunchers place processes on hosts, and torchrun's variables are often copies of theirs.
	clusterLaunchers = []*launcher{horovod, openMPI, mvapich, pmi, pals, pmix, slurm}
	outerLaunchers   = slices.Concat([]*launcher{torchrun}, clusterLaunchers)
	// launchers are in the order in which they usually nest, the innermost first.
	launchers = slices.Concat([]*launcher{native, dmlc}, outerLaunchers, []*launcher{bytePS})
)

func (l *launcher) isSet(env environment) bool {
	set := env.first(l.rank...).or(env.first(l.workers...)).or(env.first(l.servers...)).given()
	return set && (l.active == nil || l.active(env))
}

func (l *launcher) meet(env environment) (Rendezvous, error) {
	if l.rendezvous == nil {
		return Rendezvous{}, nil
	}
	return l.rendezvous(env)
}

func (l *launcher) spans(env environment) bool { return l.spansHosts != nil && l.spansHosts(env) }

// detect returns the first candidate that is set. With none, it is gradwire's own, so that errors name its variables.
func detect(env environment, candidates []*launcher) *launcher {
	for _, candidate := range candidates {
		if candidate.isSet(env) {
			return candidate
		}
	}
	return native
}

// spansHosts asks the innermost launcher that knows of hosts, even if another family gave the rank.
// A family that gives only a size is asked last, since a script has exported that.
func spansHosts(env environment) bool {
	return detect(env, slices.Concat(ranked(outerLaunchers, env), outerLaunchers)).spans(env)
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
			// Each host counts restarts by itself, so their number cannot be in the name.
			return jobFile(env, "torchrun", port.text, env("TORCHELASTIC_RUN_ID"), env("MASTER_ADDR"))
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

// torchStoreBeside is the address of torch's store, if torchrunRendezvous derives the rendezvous from it.
func torchStoreBeside(rendezvous Rendezvous, env environment) string {
	host, port := env.first("MASTER_ADDR"), env.first("MASTER_PORT")
	if derived, err := launcherAddress(host, port, 1); err != nil || derived != rendezvous {
		return ""
	}
	store, _ := launcherAddress(host, port, 0)
	return store.Address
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

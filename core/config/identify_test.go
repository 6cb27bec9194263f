package config

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

// Each is what a launcher gives rank 0 of two processes, which is the rank that would train alone in silence.
const (
	underOpenMPI  = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=0 PMIX_NAMESPACE=17 "
	underMPICH    = "PMI_RANK=0 PMI_SIZE=2 PMI_FD=9 MPI_LOCALNRANKS=2 "
	underIntel    = underMPICH + "I_MPI_HYDRA_UUID=9d26 "
	underMVAPICH  = "MV2_COMM_WORLD_RANK=0 MV2_COMM_WORLD_SIZE=2 MV2_COMM_WORLD_LOCAL_SIZE=1 PMI_ID=0 MPIRUN_ID=41 "
	underHorovod  = "HOROVOD_RANK=0 HOROVOD_SIZE=2 HOROVOD_GLOO_RENDEZVOUS_ADDR=head HOROVOD_GLOO_RENDEZVOUS_PORT=5 "
	underSlurm    = "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=77 SLURM_STEP_ID=0 "
	underPALS     = "PALS_RANKID=0 PALS_LOCAL_SIZE=1 PALS_APID=ab PMIX_RANK=0 PMIX_NAMESPACE=ab "
	underPMIx     = "PMIX_RANK=0 PMIX_NAMESPACE=prterun@1 "
	underPMIPort  = "PMI_ID=0 PMI_PORT=head:1 MPI_LOCALNRANKS=2 "
	underBytePS   = "BYTEPS_LOCAL_RANK=0 BYTEPS_LOCAL_SIZE=2 "
	preset        = "RANK=0 WORLD_SIZE=1 "
	torchrunOfOne = preset + "LOCAL_WORLD_SIZE=1 TORCHELASTIC_RUN_ID=r "
	launchOfOne   = torchrunOfOne + "GRADWIRE_RANK=0 GRADWIRE_NUM_WORKERS=1 "
	slurmTerminal = underSlurm + "SLURM_PTY_PORT=4 SLURM_TASK_PID=9 "
	hydraProxy    = "hydra_pmi_proxy --control-port head:38541 --pgid 0 --proxy-id 1"
)

var (
	withSize    = []string{underOpenMPI, underMPICH, underIntel, underMVAPICH, underHorovod, underSlurm, underBytePS + meet}
	withoutSize = []string{underPALS, underPMIx, underPMIPort}
)

// pretendParent makes one process both the only ancestor and Slurm's task.
func pretendParent(t *testing.T, command, variables string) {
	usualRead, usualAncestors := readProcess, ancestors
	t.Cleanup(func() { readProcess, ancestors = usualRead, usualAncestors })
	parent := process{strings.Fields(command), strings.Fields(variables)}
	readProcess = func(int) process { return parent }
	ancestors = func() []process { return []process{parent} }
}

func expectPlace(t *testing.T, variables string, rank, workers int) Config {
	t.Helper()
	c, err := resolve(sharedHome(t), variables+" GRADWIRE_TOKEN=t", nil)
	if err != nil || c.Rank != rank || c.NumWorkers != workers {
		t.Errorf("%s: got rank %d of %d and %v, want rank %d of %d", variables, c.Rank, c.NumWorkers, err, rank, workers)
	}
	return c
}

func expectRefusal(t *testing.T, variables string, words ...string) {
	t.Helper()
	_, err := resolve(sharedHome(t), variables+" GRADWIRE_TOKEN=t", nil)
	if status.CodeOf(err) != status.Config || slices.ContainsFunc(words, func(word string) bool { return !strings.Contains(err.Error(), word) }) {
		t.Errorf("%s: got %v, want an error with %q", variables, err, words)
	}
}

func TestEveryLauncherMakesOneJob(t *testing.T) {
	pretendParent(t, hydraProxy, "")
	for _, launched := range withSize {
		expectPlace(t, launched, 0, 2)
	}
	for _, launched := range withoutSize {
		expectRefusal(t, launched, "how many", "set WORLD_SIZE")
	}
	for _, launched := range slices.Concat(withSize, withoutSize) {
		second := strings.NewReplacer("RANK=0", "RANK=1", "ID=0 ", "ID=1 ").Replace(launched)
		expectPlace(t, second+"WORLD_SIZE=2", 1, 2)
		expectPlace(t, second+"GRADWIRE_NUM_WORKERS=2", 1, 2)
	}
}

func TestOneOfManyNeverRunsAlone(t *testing.T) {
	pretendParent(t, hydraProxy, "")
	for _, launched := range slices.Concat(withSize, withoutSize) {
		for claim, name := range map[string]string{
			preset: "WORLD_SIZE", "RANK=0": "RANK", "WORLD_SIZE=1": "WORLD_SIZE", "GRADWIRE_RANK=0": "GRADWIRE_RANK",
			preset + "GRADWIRE_NUM_SERVERS=1": "WORLD_SIZE",
		} {
			expectRefusal(t, launched+claim, name+`="`, "one of several", "GRADWIRE_NUM_WORKERS=1")
		}
	}
	expectRefusal(t, underOpenMPI+"DMLC_NUM_WORKER=1", `DMLC_NUM_WORKER="1"`, `OMPI_COMM_WORLD_SIZE="2"`)
	expectRefusal(t, underSlurm+"HOROVOD_RANK=0 HOROVOD_SIZE=1", `HOROVOD_SIZE="1"`, `SLURM_STEP_NUM_TASKS="2"`)
	expectRefusal(t, underSlurm+"PMI_RANK=0 PMI_SIZE=1", `PMI_SIZE="1"`, `SLURM_STEP_NUM_TASKS="2"`)
	expectRefusal(t, underSlurm+"WORLD_SIZE=16", `WORLD_SIZE="16" disagrees with SLURM_STEP_NUM_TASKS="2"`)
}

func TestAJobOfOneOnPurpose(t *testing.T) {
	for _, launched := range slices.Concat(withSize, withoutSize) {
		pretendParent(t, "sh", launched+torchrunOfOne)
		for _, inner := range []string{torchrunOfOne, launchOfOne, "GRADWIRE_NUM_WORKERS=1", preset + "GRADWIRE_NUM_WORKERS=1"} {
			expectPlace(t, launched+inner, 0, 1)
		}
		if c, err := resolve(t.TempDir(), launched+preset, func(a *Arguments) { a.NumWorkers = 1 }); err != nil || !c.Alone() {
			t.Errorf("%s with num_workers=1: got %+v and %v", launched, c, err)
		}
	}
	pretendParent(t, "orted", underSlurm)
	for _, variables := range []string{
		preset,
		underSlurm + underOpenMPI + "OMPI_COMM_WORLD_SIZE=1",
		underSlurm + underMPICH + "PMI_SIZE=1",
		underPMIx + "OMPI_APP_CTX_NUM_PROCS=1",
		preset + underSlurm + "SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.77.0 PALS_RANKID=0",
		preset + underSlurm + "SLURM_STEP_ID=",
		underOpenMPI + dmlcJob + "DMLC_NUM_WORKER=1 DMLC_WORKER_ID=0",
	} {
		expectPlace(t, variables, 0, 1)
	}
}

func TestMpirunInsideALauncherOfOneIsRefused(t *testing.T) {
	for _, outer := range []string{torchrunOfOne, launchOfOne} {
		pretendParent(t, "mpirun", outer)
		expectRefusal(t, outer+underOpenMPI, `OMPI_COMM_WORLD_SIZE="2"`)
	}
}

func TestBpslaunchCountsHosts(t *testing.T) {
	const local = "BYTEPS_LOCAL_SIZE=4 BYTEPS_LOCAL_RANK=3 "
	expectPlace(t, dmlcJob+local+"DMLC_WORKER_ID=2", 11, 12)
	expectPlace(t, dmlcJob+local+"DMLC_NUM_WORKER=1 DMLC_NUM_SERVER=0", 3, 4)
	expectPlace(t, dmlcJob+local+meet+pair, 1, 2)
	expectRefusal(t, dmlcJob+local, "DMLC_WORKER_ID")
	expectRefusal(t, dmlcJob+local+"DMLC_WORKER_ID=3", `DMLC_WORKER_ID="3"`)
	expectRefusal(t, dmlcJob+local+"DMLC_WORKER_ID=0 BYTEPS_LOCAL_RANK=4", `BYTEPS_LOCAL_RANK="4"`)
	if c, err := resolve(t.TempDir(), dmlcJob+"BYTEPS_LOCAL_SIZE=4", role(Server)); err != nil || c.NumWorkers != 12 {
		t.Errorf("a server counts %d workers: %v", c.NumWorkers, err)
	}
}

func TestWhereABorrowedRankMeets(t *testing.T) {
	const exported = slurmJob + "WORLD_SIZE=8 "
	if c := expectPlace(t, exported+"MASTER_ADDR=head MASTER_PORT=5", 5, 8); c.Rendezvous.Address != "head:6" {
		t.Errorf("it meets at %v", c.Rendezvous)
	}
	for _, master := range []string{"", "MASTER_ADDR=localhost MASTER_PORT=5"} {
		if c := expectPlace(t, exported+master, 5, 8); !c.SpansHosts || !strings.HasPrefix(filepath.Base(c.Rendezvous.File), "slurm-77-0") {
			t.Errorf("%s: got %+v", master, c)
		}
	}
	expectPlace(t, exported+"GRADWIRE_SERVER_RANKS=0", 4, 7)
	// mpirun has started the servers and the scheduler too.
	expectPlace(t, dmlcJob+openMPIJob, Unset, 3)
}

func TestEachRunOfHydraHasItsOwnFile(t *testing.T) {
	file := func(proxy string) string {
		pretendParent(t, proxy, "")
		return filepath.Base(expectPlace(t, underSlurm+underMPICH, 0, 2).Rendezvous.File)
	}
	first := file(hydraProxy)
	if file(strings.Replace(hydraProxy, "id 1", "id 0", 1)) != first || file(strings.Replace(hydraProxy, "38541", "38542", 1)) == first {
		t.Errorf("%s does not follow mpiexec's address", first)
	}
}

func TestAShellFromSrunIsNoTask(t *testing.T) {
	for _, shell := range []string{"/usr/bin/bash", "-zsh", "bash --login -i"} {
		pretendParent(t, shell, "")
		for _, more := range []string{"", preset, "PMI_RANK=0 PMI_SIZE=2", "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.77.0"} {
			expectPlace(t, slurmTerminal+more, 0, 1)
		}
		expectPlace(t, slurmTerminal+underIntel, 0, 2)
	}
	for _, task := range []string{"python train.py", "bash train.sh", "bash -c train", "apptainer shell", ""} {
		pretendParent(t, task, "")
		if c := expectPlace(t, slurmTerminal, 0, 2); !strings.Contains(c.Doubt, `SLURM_STEP_NUM_TASKS="2"`) {
			t.Errorf("%s: the doubt is %q", task, c.Doubt)
		}
		if c := expectPlace(t, slurmTerminal+torchrunJob, 1, 2); c.Doubt != "" {
			t.Errorf("torchrun in %s: the doubt is %q", task, c.Doubt)
		}
	}
}

func TestTheRealAncestorsBeginWithTheParent(t *testing.T) {
	if self := readProcess(os.Getpid()); !slices.Equal(self.command[:1], os.Args[:1]) || self.getenv("PATH") != os.Getenv("PATH") {
		t.Errorf("this process is %v", self.command)
	}
	if parentOf(os.Getpid()) != os.Getppid() || !slices.Equal(ancestors()[0].command, readProcess(os.Getppid()).command) {
		t.Error("the first ancestor is not the parent")
	}
}

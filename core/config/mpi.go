package config

import "strings"

// fewerHere makes a spansHosts for a launcher that says how many of its processes are on this host.
func fewerHere(localSize string, sizes ...string) func(environment) bool {
	return func(env environment) bool {
		local := env.hint(localSize)
		return local > 0 && local < env.hint(sizes...)
	}
}

// namedBy makes a rendezvous at a file that is named after the first of the variables that is set.
func namedBy(prefix string, variables ...string) func(environment) (Rendezvous, error) {
	return func(env environment) (Rendezvous, error) {
		job := env.first(variables...)
		if !job.given() {
			return Rendezvous{}, nil
		}
		return jobFile(env, prefix, job.text)
	}
}

// underHydra is true under the mpiexec of MPICH, Intel MPI and MVAPICH.
func underHydra(env environment) bool { return env("MPI_LOCALNRANKS") != "" }

// isPMIProcess leaves out the variables that srun's own PMI gives to a shell.
func isPMIProcess(env environment) bool { return underHydra(env) || !inSlurmShell(env) }

// isPALSProcess leaves out srun on a Cray, which imitates PALS and also gives the size.
func isPALSProcess(env environment) bool {
	return slurmStep(env) == "" || env("PALS_RANKID") != env("SLURM_PROCID")
}

// isPMIxProcess leaves out srun, which also gives the size, and a lone process in which MPI_Init set the variables.
func isPMIxProcess(env environment) bool {
	namespace := env("PMIX_NAMESPACE")
	return !strings.HasPrefix(namespace, "slurm.pmix") && !strings.HasPrefix(namespace, "singleton") &&
		env("OMPI_APP_CTX_NUM_PROCS") != "1"
}

func pmiSpansHosts(env environment) bool {
	if local := env.hint("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"); local > 0 {
		return local < env.hint("PMI_SIZE", "WORLD_SIZE")
	}
	return inSlurmStep(env) && slurmSpansHosts(env)
}

func pmiRendezvous(env environment) (Rendezvous, error) {
	if job := hydraJob(env); job != "" {
		return jobFile(env, "hydra", job)
	}
	if job := env.first("PMI_JOBID", "PMI_KVSNAME", "PALS_APID"); job.given() {
		return jobFile(env, "pmi", job.text, env("SLURM_RESTART_COUNT"))
	}
	if inSlurmStep(env) {
		return slurmRendezvous(env)
	}
	return Rendezvous{}, nil
}

// hydraJob identifies a run of Hydra. MPICH puts no ID in the environment, and asking on PMI_FD would disturb a program
// that uses MPI too. But the proxy on each host is given mpiexec's own address, which no other live job has.
func hydraJob(env environment) string {
	if !underHydra(env) {
		return ""
	}
	if id := env("I_MPI_HYDRA_UUID"); id != "" {
		return id
	}
	for _, ancestor := range ancestors() {
		if address := ancestor.option("--control-port"); address != "" {
			return address + "-" + ancestor.option("--pgid")
		}
	}
	return ""
}

// mvapichRendezvous serves both of MVAPICH's launchers: mpirun_rsh, which sets MPIRUN_ID, and Hydra.
func mvapichRendezvous(env environment) (Rendezvous, error) {
	if job := env("MPIRUN_ID"); job != "" {
		return jobFile(env, "mvapich", job)
	}
	return pmiRendezvous(env)
}

func horovodRendezvous(env environment) (Rendezvous, error) {
	port := env("HOROVOD_GLOO_RENDEZVOUS_PORT")
	if port == "" {
		return Rendezvous{}, nil
	}
	return jobFile(env, "horovod", env("HOROVOD_GLOO_RENDEZVOUS_ADDR"), port)
}

package config

import (
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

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

var shells = []string{"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"}

// onSlurmTerminal is true for the one task that srun --pty gives a terminal.
func onSlurmTerminal(env environment) bool {
	return inSlurmStep(env) && env("SLURM_PTY_PORT") != "" && env("SLURM_PROCID") == "0"
}

// inSlurmShell is true for what the user types into "srun --pty bash". The step's other shells had no input, and have
// ended. The variables alone cannot tell, since "srun --pty python train.py" sets the same and does run every task.
func inSlurmShell(env environment) bool {
	if !onSlurmTerminal(env) {
		return false
	}
	command := readProcess(env.hint("SLURM_TASK_PID")).command
	if len(command) == 0 || !slices.Contains(shells, strings.TrimPrefix(filepath.Base(command[0]), "-")) {
		return false
	}
	// A script, or the command of -c, would be a word that is not an option.
	return !slices.ContainsFunc(command[1:], func(word string) bool { return !strings.HasPrefix(word, "-") })
}

func isSlurmTask(env environment) bool { return inSlurmStep(env) && !inSlurmShell(env) }

// slurmDoubt covers the interactive programs that inSlurmShell does not know, such as a container's shell.
func slurmDoubt(size setting, env environment) string {
	if !onSlurmTerminal(env) || !slices.Contains(slurm.workers, size.name) && (size.name != "PMI_SIZE" || underHydra(env)) {
		return ""
	}
	return fmt.Sprintf("%v makes this process one of several tasks, but srun --pty gives a terminal to the first alone; "+
		"if you typed this command there, start it with srun, or set GRADWIRE_NUM_WORKERS=1 to run it alone", size)
}

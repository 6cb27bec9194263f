package config

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
)

// A process is what /proc tells of another. Launchers reveal some facts only there. What cannot be read is empty.
type process struct {
	command, variables []string
}

func (p process) getenv(name string) string {
	for _, variable := range p.variables {
		if value, found := strings.CutPrefix(variable, name+"="); found {
			return value
		}
	}
	return ""
}

// option returns the word that follows name on the command line.
func (p process) option(name string) string {
	if at := slices.Index(p.command, name); at >= 0 && at+1 < len(p.command) {
		return p.command[at+1]
	}
	return ""
}

// readProcess and ancestors are variables so that tests can describe other process trees.
var (
	readProcess = func(pid int) process {
		return process{command: procWords(pid, "cmdline"), variables: procWords(pid, "environ")}
	}
	// ancestors begins with the parent.
	ancestors = func() (found []process) {
		for pid := os.Getppid(); pid > 0; pid = parentOf(pid) {
			found = append(found, readProcess(pid))
		}
		return found
	}
)

func procWords(pid int, file string) []string {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, file))
	return strings.FieldsFunc(string(content), func(r rune) bool { return r == 0 })
}

// parentOf is 0 for the first process, and for one that has ended.
func parentOf(pid int) int {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	// The program's name may hold any character, and the state and the parent follow its closing bracket.
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) < 2 {
		return 0
	}
	parent, _ := strconv.Atoi(string(fields[1]))
	return parent
}

package host

import (
	"math/bits"
	"runtime"
	"strconv"
	"testing"
	"testing/fstest"
)

func TestAffinityHasTheCoresThatTheRuntimeFound(t *testing.T) {
	cores := 0
	for _, digit := range Affinity() {
		value, _ := strconv.ParseUint(string(digit), 16, 4)
		cores += bits.OnesCount64(value)
	}
	if cores != runtime.NumCPU() {
		t.Errorf("%q has %d cores, not %d", Affinity(), cores, runtime.NumCPU())
	}
}

func TestQuotaIsTheTightestOfTheProcesssCgroups(t *testing.T) {
	const top = "sys/fs/cgroup"
	for name, c := range map[string]struct {
		membership string
		files      map[string]string
		cores      float64
		cgroup     string
	}{
		"none":              {"0::/a\n", map[string]string{"/a/cpu.max": "max 100000\n"}, 0, ""},
		"its own":           {"0::/a/b\n", map[string]string{"/a/b/cpu.max": "50000 100000\n", "/a/cpu.max": "400000 100000\n"}, 0.5, top + "/a/b"},
		"its parent's":      {"0::/a/b\n", map[string]string{"/a/b/cpu.max": "max 100000\n", "/a/cpu.max": "300000 100000\n"}, 3, top + "/a"},
		"version 1, none":   {"1:cpu:/\n0::/\n", map[string]string{"/cpu/cpu.cfs_quota_us": "-1\n", "/cpu/cpu.cfs_period_us": "100000\n"}, 0, ""},
		"version 1, Docker": {"3:cpuset:/x\n2:cpu,cpuacct:/docker/1\n", map[string]string{"/cpu/cpu.cfs_quota_us": "150000\n", "/cpu/cpu.cfs_period_us": "100000\n"}, 1.5, top + "/cpu"},
	} {
		root := fstest.MapFS{"proc/self/cgroup": {Data: []byte(c.membership)}}
		for file, content := range c.files {
			root[top+file] = &fstest.MapFile{Data: []byte(content)}
		}
		if cores, cgroup := Quota(root); cores != c.cores || cgroup != c.cgroup {
			t.Errorf("%s: %v cores in %q, want %v in %q", name, cores, cgroup, c.cores, c.cgroup)
		}
	}
}

package host_test

import (
	"math"
	"testing"
	"testing/fstest"

	"github.com/gradwire/gradwire/core/base/host"
)

func TestMemoryIsTheTightestOfTheHostAndItsCgroups(t *testing.T) {
	const meminfo = "MemTotal:        1000 kB\nMemFree:          100 kB\nMemAvailable:     500 kB\n"
	for name, test := range map[string]struct {
		files map[string]string
		want  host.Memory
	}{
		"nothing known": {nil, host.Memory{Total: math.MaxInt, Available: math.MaxInt}},
		"no limit": {map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "0::/job\n", "sys/fs/cgroup/job/memory.max": "max\n",
		}, host.Memory{Total: 1024000, Available: 512000}},
		"a parent's limit": {map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/memory.max": "max\n",
			"sys/fs/cgroup/job/memory.max": "9000\n", "sys/fs/cgroup/job/memory.current": "8000\n",
			"sys/fs/cgroup/job/memory.stat": "anon 7000\nactive_file 700\ninactive_file 300\n",
		}, host.Memory{Total: 9000, Available: 1300}},
		"version 1, over its limit": {map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "4:cpu:/\n3:memory:/docker/1\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n", "sys/fs/cgroup/memory/memory.usage_in_bytes": "9100\n",
		}, host.Memory{Total: 9000, Available: 0}},
	} {
		root := fstest.MapFS{}
		for file, text := range test.files {
			root[file] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := host.ReadMemory(root); got != test.want {
			t.Errorf("%s: got %+v, want %+v", name, got, test.want)
		}
	}
}

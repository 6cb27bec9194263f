package host

import (
	"io/fs"
	"math"
	"path"
	"strconv"
	"strings"
)

// Memory is in bytes, and is the tightest of what the host and the process's cgroups allow.
type Memory struct {
	Total int
	// Available counts the file cache that the kernel would readily drop.
	Available int
}

// ReadMemory takes the file system's root. What it cannot find out is unlimited.
func ReadMemory(root fs.FS) Memory {
	memory := Memory{Total: math.MaxInt, Available: math.MaxInt}
	text, _ := fs.ReadFile(root, "proc/meminfo")
	if kibibytes, found := numberAfter(text, "MemTotal:"); found {
		memory.Total = kibibytes << 10
	}
	if kibibytes, found := numberAfter(text, "MemAvailable:"); found {
		memory.Available = kibibytes << 10
	}
	for folder, version1 := range cgroups(root, "memory") {
		limitFile, usageFile, cacheField := "memory.max", "memory.current", "inactive_file "
		if version1 {
			limitFile, usageFile, cacheField = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "
		}
		read := func(file, field string) (int, bool) {
			text, _ := fs.ReadFile(root, path.Join(folder, file))
			return numberAfter(text, field)
		}
		if limit, limited := read(limitFile, ""); limited && limit < math.MaxInt/2 {
			usage, _ := read(usageFile, "")
			cache, _ := read("memory.stat", cacheField)
			memory.Total = min(memory.Total, limit)
			memory.Available = min(memory.Available, max(0, limit-usage+cache))
		}
	}
	return memory
}

// numberAfter reads the first line that begins with prefix.
func numberAfter(text []byte, prefix string) (int, bool) {
	for line := range strings.Lines(string(text)) {
		if rest, found := strings.CutPrefix(line, prefix); found {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			number, err := strconv.Atoi(word)
			return number, err == nil
		}
	}
	return 0, false
}

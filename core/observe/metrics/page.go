// Package metrics serves a process's metrics in Prometheus's text format.
//
// It does without the Prometheus client and net/http, which would double the size of the library.
// No failure here ends a job, and the connections and requests that it holds are bounded.
package metrics

import (
	"bytes"
	"fmt"
	"os"
	"runtime"
	runtimemetrics "runtime/metrics"
	"strconv"
	"strings"
)

// Label is a name and any text.
type Label struct{ Name, Value string }

// Page collects one scrape. A metric whose name ends in _total is a counter, and any other a gauge.
type Page struct {
	common   []Label // of the source that is adding
	order    []*bytes.Buffer
	families map[string]*bytes.Buffer // the format wants each metric's samples together
}

var escaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`)

// Add adds a sample.
func (p *Page) Add(name, help string, value float64, labels ...Label) {
	family := p.families[name]
	if family == nil {
		kind := "gauge"
		if strings.HasSuffix(name, "_total") {
			kind = "counter"
		}
		family = bytes.NewBuffer(fmt.Appendf(nil, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind))
		p.families[name] = family
		p.order = append(p.order, family)
	}
	var pairs []string
	for _, label := range append(labels[:len(labels):len(labels)], p.common...) {
		pairs = append(pairs, label.Name+`="`+escaper.Replace(strings.ToValidUTF8(label.Value, "?"))+`"`)
	}
	family.WriteString(name)
	if len(pairs) > 0 {
		fmt.Fprintf(family, "{%s}", strings.Join(pairs, ","))
	}
	fmt.Fprintf(family, " %s\n", strconv.FormatFloat(value, 'f', -1, 64))
}

func render(sources []*source) []byte {
	page := &Page{families: map[string]*bytes.Buffer{}}
	page.addProcess()
	for _, each := range sources {
		page.common = each.labels
		each.collect(page)
	}
	var text []byte
	for _, family := range page.order {
		text = append(text, family.Bytes()...)
	}
	return text
}

// addProcess uses the Prometheus client's names, which dashboards know.
func (p *Page) addProcess() {
	p.Add("go_goroutines", "Goroutines of the library.", float64(runtime.NumGoroutine()))
	heap := []runtimemetrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	runtimemetrics.Read(heap)
	p.Add("go_memstats_heap_alloc_bytes", "Objects on the library's heap, which holds no tensor data.", float64(heap[0].Value.Uint64()))
	if descriptors, err := os.ReadDir("/proc/self/fd"); err == nil {
		p.Add("process_open_fds", "Open file descriptors.", float64(len(descriptors)))
	}
	var sizePages, residentPages int
	memory, _ := os.ReadFile("/proc/self/statm")
	if _, err := fmt.Sscan(string(memory), &sizePages, &residentPages); err == nil {
		p.Add("process_resident_memory_bytes", "Resident memory.", float64(residentPages*os.Getpagesize()))
	}
}

package metrics

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net/textproto"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/transport"
)

const (
	maxRequestBytes = 16 << 10
	maxScrapers     = 16
	scrapeTimeout   = 5 * time.Second
	contentType     = "text/plain; version=0.0.4; charset=utf-8"
)

type source struct {
	slot    int
	labels  []Label
	collect func(*Page)
}

// Endpoint serves its sources over HTTP, for as long as it has any. Its zero value is ready, and holds nothing.
type Endpoint struct {
	mutex    sync.Mutex
	listener *transport.Listener
	sources  []*source           // by slot
	scrapers []*transport.Socket // oldest first
	warned   bool
}

// Add serves a source, at address unless the endpoint already listens. It returns the address in use, which is empty
// if it cannot listen. That is only worth a warning: metrics must not end a job.
func (e *Endpoint) Add(address string, log *slog.Logger, labels []Label, collect func(*Page)) (served string, remove func()) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if e.listener == nil {
		e.listen(address, log)
	}
	if e.listener != nil {
		served = e.listener.Address().String()
	}
	// The slot tells apart sources whose other labels are equal, such as two local stores.
	added := &source{collect: collect}
	for added.slot < len(e.sources) && e.sources[added.slot].slot == added.slot {
		added.slot++
	}
	added.labels = append(slices.Clone(labels), Label{"slot", strconv.Itoa(added.slot)})
	e.sources = slices.Insert(e.sources, added.slot, added)
	return served, func() { e.remove(added) }
}

func (e *Endpoint) listen(address string, log *slog.Logger) {
	listener, err := transport.Listen("tcp", address)
	if err != nil {
		if !e.warned {
			log.Warn("this process serves no metrics; set GRADWIRE_METRICS to the first of a free range of this host's ports, or to 0",
				"address", address, "cause", err)
		}
		e.warned = true
		return
	}
	e.listener = listener
	listener.Serve(func(err error) { log.Error("a scrape of the metrics failed", "cause", err) }, e.answer)
	announce := log.Info
	if strings.HasSuffix(address, ":0") {
		announce = log.Warn // the default level, since the user has yet to learn the port
	}
	announce("serving metrics", "url", fmt.Sprintf("http://%v/metrics", listener.Address()))
}

func (e *Endpoint) remove(removed *source) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	e.sources = slices.DeleteFunc(e.sources, func(other *source) bool { return other == removed })
	if len(e.sources) > 0 || e.listener == nil {
		return
	}
	e.listener.Close()
	for _, scraper := range e.scrapers {
		_ = scraper.Close()
	}
	e.listener, e.scrapers = nil, nil
}

// admit makes room by dropping the oldest connection, so silent ones cannot keep a real scraper out.
func (e *Endpoint) admit(scraper *transport.Socket) (leave func()) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	e.scrapers = append(e.scrapers, scraper)
	if len(e.scrapers) > maxScrapers {
		_ = e.scrapers[0].Close()
		e.scrapers = slices.Delete(e.scrapers, 0, 1)
	}
	return func() {
		_ = scraper.Close()
		e.mutex.Lock()
		defer e.mutex.Unlock()
		e.scrapers = slices.DeleteFunc(e.scrapers, func(other *transport.Socket) bool { return other == scraper })
	}
}

// answer answers one request.
func (e *Endpoint) answer(scraper *transport.Socket) {
	defer e.admit(scraper)()
	_ = scraper.SetDeadline(time.Now().Add(scrapeTimeout))
	method, path, err := readRequest(scraper)
	outcome, body := "200 OK", []byte("gradwire serves GET /metrics\n")
	switch {
	case err != nil:
		outcome = "400 Bad Request"
	case method != "GET" && method != "HEAD":
		outcome = "405 Method Not Allowed"
	case path != "/metrics" && path != "/":
		outcome = "404 Not Found"
	default:
		e.mutex.Lock()
		sources := slices.Clone(e.sources)
		e.mutex.Unlock()
		body = render(sources)
	}
	response := fmt.Appendf(nil, "HTTP/1.1 %s\r\nContent-Type: %s\r\nContent-Length: %d\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
		outcome, contentType, len(body))
	if method != "HEAD" {
		response = append(response, body...)
	}
	_, _ = scraper.Write(response)
}

func readRequest(scraper io.Reader) (method, path string, err error) {
	reader := textproto.NewReader(bufio.NewReader(io.LimitReader(scraper, maxRequestBytes)))
	line, err := reader.ReadLine()
	if err != nil {
		return "", "", err
	}
	words := strings.Fields(line)
	if len(words) != 3 || !strings.HasPrefix(words[2], "HTTP/1.") {
		return "", "", status.Errorf(status.Argument, "it is not an HTTP request")
	}
	_, err = reader.ReadMIMEHeader()
	path, _, _ = strings.Cut(words[1], "?")
	return words[0], path, err
}

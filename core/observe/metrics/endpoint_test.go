package metrics

import (
	"io"
	"log/slog"
	"net"
	"strings"
	"testing"
)

func ask(t *testing.T, address, requestLine string) string {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	_, _ = io.WriteString(conn, requestLine+"\r\n\r\n")
	response, _ := io.ReadAll(conn)
	return string(response)
}

func TestAnEndpointServesItsSourcesUntilTheLastGoes(t *testing.T) {
	var endpoint Endpoint
	add := func(value float64) (string, func()) {
		return endpoint.Add("127.0.0.1:0", slog.New(slog.DiscardHandler), []Label{{"job", "a\"b\n"}}, func(page *Page) {
			page.Add("calls_total", "Calls.", value)
			page.Add("depth", "Depth.", value/2)
		})
	}
	address, removeFirst := add(1)
	_, removeSecond := add(3)
	const page = `# HELP calls_total Calls.
# TYPE calls_total counter
calls_total{job="a\"b\n",slot="0"} 1
calls_total{job="a\"b\n",slot="1"} 3
# HELP depth Depth.
# TYPE depth gauge
depth{job="a\"b\n",slot="0"} 0.5
depth{job="a\"b\n",slot="1"} 1.5
`
	for request, want := range map[string]string{
		"GET /metrics?x HTTP/1.1": page, "GET /other HTTP/1.1": " 404 ", "POST / HTTP/1.1": " 405 ", "hello": " 400 ",
	} {
		if response := ask(t, address, request); !strings.Contains(response, want) {
			t.Errorf("%s got:\n%s", request, response)
		}
	}
	removeFirst()
	if response := ask(t, address, "GET / HTTP/1.1"); strings.Contains(response, `slot="0"`) || !strings.Contains(response, `slot="1"`) {
		t.Errorf("with only the second source, the page is:\n%s", response)
	}
	removeSecond()
	if endpoint.listener != nil {
		t.Error("it listens with no source")
	}
}

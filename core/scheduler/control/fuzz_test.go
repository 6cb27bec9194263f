package control

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/scheduler"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

// recording is a connection whose peer has said all that it will.
type recording struct {
	net.Conn
	said io.Reader
}

func (r recording) Read(into []byte) (int, error) { return r.said.Read(into) }
func (recording) Write(data []byte) (int, error)  { return len(data), nil }
func (recording) Close() error                    { return nil }

func FuzzFrames(f *testing.F) {
	arrive := []byte(`{"kind":"arrive","group":1}`)
	for _, frames := range [][]frame{
		{{dataFrame, 0, 0, arrive}, {dataFrame, 0, 1, arrive}, {kind: heartbeat}, {dataFrame, 1, 1, arrive}, newFarewell("why")},
		{{dataFrame, 5, 0, arrive}},
		{{kind: heartbeat, received: 9}},
		{{kind: greeting, number: 1}},
		{{kind: dataFrame, body: []byte("{")}},
	} {
		var stream []byte
		for _, each := range frames {
			stream = each.appendTo(stream)
		}
		f.Add(stream)
	}
	f.Add(bytes.Repeat([]byte{byte(dataFrame), 0xff, 0xff}, headerBytes))
	f.Fuzz(func(t *testing.T, stream []byte) {
		if first, err := readGreeting(bytes.NewReader(stream)); err == nil && !bytes.HasPrefix(stream, first.appendTo(nil)) {
			t.Errorf("%+v does not encode to what it was read from", first)
		}
		channel := newChannel(settingsAt("", Patience), end{})
		defer channel.Close()
		channel.Send(scheduler.Message{Kind: scheduler.Finish})
		channel.attach(recording{said: bytes.NewReader(stream)}, 0)
		if _, panicked := errors.AsType[*status.Error](expectFailure(t, channel, "")); panicked {
			t.Error(channel.failure)
		}
	})
}

// FuzzScheduler takes lines of a session's digit and a message. A line that is no message disconnects the session.
func FuzzScheduler(f *testing.F) {
	const join = `0{"kind":"join","application":{"rank":0,"size":{"workers":2,"servers":1}}}
1{"kind":"join","application":{"rank":-1,"size":{"workers":2,"servers":1}}}
2{"kind":"join","application":{"server":true,"rank":0,"size":{"workers":2,"servers":1}}}
`
	for _, spec := range []string{`{"members":"AAQ","servers":"CA"}`, `{"members":"AAQ","servers":"CA","elastic":true}`, `{"members":"BAMAJA"}`, "null"} {
		f.Add([]byte(join + `0{"kind":"open","group":1,"spec":` + spec + `}
1{"kind":"open","group":1,"spec":` + spec + `}
0{"kind":"arrive","group":1}
0{"kind":"inquire","group":1,"node":-1,"nodes":"HA"}
1
3{"kind":"join","application":{"rank":1,"size":{"workers":2,"servers":1}}}
3{"kind":"open","group":1,"spec":` + spec + `}
0{"kind":"leave","group":1,"failure":{}}
0{"kind":"finish"}
2`))
	}
	f.Fuzz(func(t *testing.T, script []byte) {
		machine := scheduler.NewScheduler(scheduler.Size{Workers: 2, Servers: 1}, config.Unset)
		var sessions [8]scheduler.Session
		for line := range bytes.Lines(script) {
			slot := int(line[0]) % len(sessions)
			session := sessions[slot]*scheduler.Session(len(sessions)) + scheduler.Session(slot+1)
			var message scheduler.Message
			if json.Unmarshal(line[1:], &message) == nil {
				machine.Receive(session, message)
			} else {
				machine.Disconnected(session, "it hung up")
				sessions[slot]++
			}
			if slot%2 == 0 {
				machine.Flush()
			}
			for _, delivery := range machine.Drain() {
				_, err := json.Marshal(delivery.Message)
				Check(t, err)
			}
		}
	})
}

func FuzzRendezvousFile(f *testing.F) {
	valid := notice{Job: handshake.JobID{1}, Hosts: []string{loopback}, Port: "1", HostID: "host"}
	encoded, _ := json.Marshal(valid)
	for _, text := range []string{"", "a user's file", noticeMagic + "{", noticeMagic + string(encoded) + "\n" + string(valid.knock())} {
		f.Add([]byte(text))
	}
	path := filepath.Join(f.TempDir(), "job")
	f.Fuzz(func(t *testing.T, text []byte) {
		Check(t, os.WriteFile(path, text, 0o600))
		foreign := len(text) > 0 && !bytes.HasPrefix(text, []byte(noticeMagic))
		content, err := readNotice(path)
		if errors.Is(err, errForeignFile) != foreign || err == nil && content.Job == (handshake.JobID{}) {
			t.Fatalf("got %+v, %v", content, err)
		}
		file, err := publish(config.Rendezvous{File: path}, valid)
		if foreign {
			if after, _ := os.ReadFile(path); err == nil || !bytes.Equal(after, text) {
				t.Fatal("a foreign file was overwritten")
			}
			return
		}
		Check(t, err)
		defer file.withdraw()
		if content, err = readNotice(path); err != nil || !reflect.DeepEqual(content, valid) {
			t.Fatalf("after publishing, got %+v, %v", content, err)
		}
	})
}

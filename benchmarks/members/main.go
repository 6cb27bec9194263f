// Command members times the life of a large job, for the scale section. The members are real nodes with real sockets,
// in a few processes that it starts. It prints each phase's seconds, and what a node holds and has sent after it.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"syscall"
	"time"
)

var (
	rendezvous = flag.String("rendezvous", "", "where the members meet")
	members    = flag.Int("members", 1024, "the job's size")
	perHost    = flag.Int("per-host", 8, "members on each imagined host")
	processes  = flag.Int("processes", 4, "processes that run them")
	partIndex  = flag.Int("part", -1, "set for those processes")
)

// request asks a part to run a phase, or to measure. It answers both with gauges.
type request struct {
	Phase   int
	Measure bool
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	flag.Parse()
	if *partIndex >= 0 {
		serve()
	} else {
		drive()
	}
}

// serve ends with its input.
func serve() {
	own := newPart(job{*members, *perHost, *rendezvous, os.Getenv}, *members**partIndex / *processes, *members*(*partIndex+1) / *processes)
	requests, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	check(answers.Encode(gauges{}))
	for asked := (request{}); requests.Decode(&asked) == nil; {
		var answer gauges
		if asked.Measure {
			answer = own.measure()
		} else {
			check(own.run(phases[asked.Phase]))
		}
		check(answers.Encode(answer))
	}
}

type child struct {
	requests *json.Encoder
	answers  *json.Decoder
	end      func()
}

func start(index int) child {
	self, err := os.Executable()
	check(err)
	command := exec.Command(self, append(os.Args[1:], fmt.Sprint("-part=", index))...)
	command.Stderr = os.Stderr
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	input, err := command.StdinPipe()
	check(err)
	output, err := command.StdoutPipe()
	check(err)
	check(command.Start())
	started := child{json.NewEncoder(input), json.NewDecoder(output), func() {
		check(input.Close())
		check(command.Wait())
	}}
	check(started.answers.Decode(new(gauges))) // it is ready
	return started
}

func ask(children []child, what request) (most gauges) {
	for _, each := range children {
		check(each.requests.Encode(what))
	}
	for _, each := range children {
		var answer gauges
		check(each.answers.Decode(&answer))
		most = most.max(answer)
	}
	return most
}

func drive() {
	type result struct {
		Phase   string  `json:"phase"`
		Seconds float64 `json:"seconds"`
		gauges
	}
	var children []child
	for index := range *processes {
		children = append(children, start(index))
	}
	var results []result
	for index, step := range phases {
		began := time.Now()
		ask(children, request{Phase: index})
		seconds := time.Since(began).Seconds()
		log.Printf("%d members: %s took %.2f s", *members, step.name, seconds)
		results = append(results, result{step.name, seconds, ask(children, request{Measure: true})})
	}
	for _, each := range children {
		each.end()
	}
	check(json.NewEncoder(os.Stdout).Encode(results))
}

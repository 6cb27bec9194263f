package main

import (
	"encoding/json"
	"math"
	"os"
	"testing"
)

// With free cores, the model must give what can be worked out by hand, plus the time to fill the windows.
func TestKnownBounds(t *testing.T) {
	const bytes, megabits = 16 << 20, 400
	free, tensor := Costs{Efficiency: 1, NetworkByte: 1e-12}, bytes*8/(megabits*1e6)
	for name, test := range map[string]struct {
		setup Setup
		want  float64
	}{
		"a ring":        {Setup{Hosts: 8, WorkersPerHost: 1, Bytes: bytes, Megabits: megabits}, 2 * 7.0 / 8 * tensor},
		"crowded hosts": {Setup{Hosts: 4, WorkersPerHost: 4, Bytes: bytes, Megabits: megabits}, 2 * 3.0 / 4 * tensor},
		"serving hosts": {Setup{Hosts: 4, WorkersPerHost: 1, ServingHosts: 4, Bytes: bytes, Megabits: megabits}, tensor},
		"two hops":      {Setup{Hosts: 16, WorkersPerHost: 1, Bytes: 4096, Delay: 1e-3}, 2e-3},
	} {
		if got := modelled(test.setup, free); got < 0.999*test.want || got > 1.05*test.want {
			t.Errorf("%s: %.4g s, not %.4g", name, got, test.want)
		}
	}
}

// The file is a Report. If a change to the schedules fails this, measure again: the prediction in the docs is stale.
func TestTheModelFitsTheRecordedRuns(t *testing.T) {
	text, err := os.ReadFile("testdata/report.json")
	if err != nil {
		t.Fatal(err)
	}
	var report Report
	if err := json.Unmarshal(text, &report); err != nil || len(report.Runs) == 0 {
		t.Fatal("no runs: ", err)
	}
	for _, run := range report.Runs {
		if got := modelled(run.Setup, report.Costs); math.Abs(got/run.Seconds-1) > 0.15 {
			t.Errorf("%+v: the model gives %.4g s", run.Run, got)
		}
	}
}

func TestFitFindsTheCostsThatMadeTheRuns(t *testing.T) {
	made := Costs{Efficiency: 0.9, Call: 30e-6, Frame: 20e-6, NetworkByte: 0.7e-9, LocalByte: 0.1e-9}
	var runs []Run
	for _, setup := range []Setup{{Bytes: 1 << 20, Megabits: 400}, {Bytes: 4096, Delay: 1e-4}, {Bytes: 1 << 20}} {
		setup.Hosts, setup.WorkersPerHost, setup.Cores = 4, 1, 2
		runs = append(runs, Run{setup, modelled(setup, made)})
	}
	fitted := Fit(runs)
	for _, run := range runs {
		if got := modelled(run.Setup, fitted); math.Abs(got/run.Seconds-1) > 0.05 {
			t.Errorf("%+v: %+v gives %.4g s", run, fitted, got)
		}
	}
}

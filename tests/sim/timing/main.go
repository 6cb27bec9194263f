// Command timing models how long an all-reduce takes. It follows every frame of the product's own schedules through
// cores and links, fits what those cost to measured runs, and predicts clusters that are too large to emulate.
// It reads runs as JSON, which the benchmarks' prediction section measures, and writes a Report.
//
// The model has no packet loss, no stragglers and no switch that is slower than its ports, so real jobs are slower.
package main

import (
	"encoding/json"
	"flag"
	"log"
	"os"
)

// Report has the fitted costs, with the model's time for each run and for each cluster that it predicts.
type Report struct {
	Costs       Costs      `json:"costs"`
	Runs        []Modelled `json:"runs"`
	Predictions []Run      `json:"predictions"`
}

// Modelled is a run beside the model's time for it.
type Modelled struct {
	Run
	Model float64 `json:"model"`
}

// thousandWorkers lists clusters of 1,024 workers, with a core for each and links of 100 Gbit/s that are 10 µs apart.
func thousandWorkers() (setups []Setup) {
	for _, bytes := range []int{4 << 10, 1 << 20, 25 << 20, 100 << 20} {
		for _, servingHosts := range []int{0, 128} {
			if servingHosts == 0 || bytes > 1<<20 {
				setups = append(setups, Setup{Hosts: 128, WorkersPerHost: 8, ServingHosts: servingHosts, Bytes: bytes, Megabits: 100_000, Delay: 10e-6})
			}
		}
	}
	return setups
}

func main() {
	predict := flag.Bool("predict", true, "also model 1,024 workers, which takes about two minutes")
	flag.Parse()
	var runs []Run
	if err := json.NewDecoder(os.Stdin).Decode(&runs); err != nil {
		log.Fatalf("cannot read the runs: %v", err)
	}
	report := Report{Costs: Fit(runs)}
	for _, run := range runs {
		report.Runs = append(report.Runs, Modelled{run, modelled(run.Setup, report.Costs)})
	}
	for _, setup := range thousandWorkers() {
		if *predict {
			report.Predictions = append(report.Predictions, Run{setup, modelled(setup, report.Costs)})
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(report); err != nil {
		log.Fatal(err)
	}
}

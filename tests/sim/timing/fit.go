package main

import "math"

// Run is a setup that was measured.
type Run struct {
	Setup
	Seconds float64 `json:"seconds"`
}

// modelled follows several small calls, since the next one's work overlaps the last one's waits.
func modelled(setup Setup, costs Costs) float64 {
	calls := 1
	if setup.Bytes <= 256<<10 {
		calls = 8
	} else if setup.BurstBytes > 0 {
		calls = 2 // as many as are measured together, which share one burst
	}
	return Seconds(setup, costs, calls)
}

// misfit weighs the worst runs most.
func misfit(runs []Run, costs Costs) (sum float64) {
	for _, run := range runs {
		sum += math.Pow(math.Log(modelled(run.Setup, costs)/run.Seconds), 4)
	}
	return sum
}

// Fit finds the costs that come nearest to the runs. It changes one at a time, by ever smaller factors.
func Fit(runs []Run) Costs {
	costs := Costs{Efficiency: 0.95, Call: 20e-6, Frame: 10e-6, NetworkByte: 0.4e-9, LocalByte: 0.1e-9, Wake: 50e-6}
	least := misfit(runs, costs)
	improve := func(cost *float64, factor float64) bool {
		before := *cost
		*cost *= factor
		if tried := misfit(runs, costs); tried < 0.99*least && costs.Efficiency <= 1 {
			least = tried
			return true
		}
		*cost = before
		return false
	}
	for factor := 1.5; factor > 1.01; factor = math.Sqrt(factor) {
		for _, cost := range []*float64{&costs.NetworkByte, &costs.Wake, &costs.Frame, &costs.LocalByte, &costs.Call, &costs.Efficiency} {
			for improve(cost, factor) {
			}
			for improve(cost, 1/factor) {
			}
		}
	}
	return costs
}

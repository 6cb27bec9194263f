package config

import "testing"

func TestMetricsAddresses(t *testing.T) {
	for variables, want := range map[string]string{
		pair + meet + "GRADWIRE_METRICS=9400":         "127.0.0.1:9401",
		pair + meet + "GRADWIRE_METRICS=:9400":        "127.0.0.1:9401",
		pair + meet + "GRADWIRE_METRICS=0.0.0.0:9400": "0.0.0.0:9401",
		pair + meet + "GRADWIRE_METRICS=[::1]:9400":   "[::1]:9401",
		pair + meet + "GRADWIRE_METRICS=0":            "127.0.0.1:0",
	} {
		settings, err := resolve(t.TempDir(), variables, nil)
		if got := settings.Metrics.Address(settings.Rank); err != nil || got != want {
			t.Errorf("%s: got %s and %v, want %s", variables, got, err, want)
		}
	}
}

func TestAJobOfOneTakesTheMetricsPortOfItsProcess(t *testing.T) {
	settings, err := resolve(t.TempDir(), slurmJob+"GRADWIRE_METRICS=9400", func(a *Arguments) { a.Private = true })
	if got := settings.Metrics.Address(0); err != nil || got != "127.0.0.1:9405" {
		t.Errorf("got %s and %v", got, err)
	}
}

func TestAPrivateJobWithinAnElasticOneIsNotRecorded(t *testing.T) {
	for variables, want := range map[string]bool{"": true, "GRADWIRE_ELASTIC=1": false} {
		settings, err := resolve(t.TempDir(), variables, func(a *Arguments) {
			a.Private, a.Rank, a.NumWorkers, a.Rendezvous, a.Token = true, 0, 2, "tcp://127.0.0.1:0", "the tests' own token"
		})
		if recorded := settings.JobsFolder != ""; err != nil || recorded != want {
			t.Errorf("%q: recorded is %v, with %v", variables, recorded, err)
		}
	}
}

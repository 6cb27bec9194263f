package config

import (
	"strings"
	"testing"
	"time"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/scheduler"
)

func TestReplicationAndGrowth(t *testing.T) {
	const job = meet + "GRADWIRE_NUM_WORKERS=3 GRADWIRE_MAX_WORKERS=5 GRADWIRE_REPLICAS=2 "
	home := t.TempDir()
	newcomer, err := resolve(home, job+"GRADWIRE_RANK=4 GRADWIRE_JOIN=1 GRADWIRE_STEP_TIMEOUT=1.5", nil)
	if want := (scheduler.Size{Workers: 5, Vacant: 2, Replicas: 2}); err != nil || newcomer.Size() != want || newcomer.Rank != 4 ||
		newcomer.Joins || newcomer.StepTimeout != 1500*time.Millisecond {
		t.Errorf("a new worker has %+v, %v", newcomer, err)
	}
	joiner, err := resolve(home, job+"GRADWIRE_RANK=7 GRADWIRE_JOIN=1", role(Server))
	if err != nil || !joiner.Joins || joiner.Rank != 7 || joiner.EmbedsScheduler {
		t.Errorf("a server that joins has %+v, %v", joiner, err)
	}
	local, err := resolve(home, job, func(a *Arguments) { a.Private = true })
	if err != nil || local.Size() != (scheduler.Size{Workers: 1}) {
		t.Errorf("a private job has %+v, %v", local, err)
	}
}

func TestReplicationThatCannotWorkIsRefused(t *testing.T) {
	for variables, want := range map[string]string{
		"GRADWIRE_REPLICAS=3":                                           "needs a worker for each copy",
		"GRADWIRE_REPLICAS=2 GRADWIRE_NUM_SERVERS=1":                    "needs a server for each copy, and the job has 1",
		"GRADWIRE_REPLICAS=0":                                           "from 1 to 5",
		"GRADWIRE_MAX_WORKERS=1":                                        "from 2 to",
		"GRADWIRE_MAX_WORKERS=4":                                        "needs a dedicated server",
		"GRADWIRE_MAX_WORKERS=4 GRADWIRE_NUM_SERVERS=1 GRADWIRE_RANK=4": "raise GRADWIRE_MAX_WORKERS",
		"GRADWIRE_STEP_TIMEOUT=0":                                       "GRADWIRE_STEP_TIMEOUT",
	} {
		if _, err := resolve(t.TempDir(), pair+meet+variables, nil); status.CodeOf(err) != status.Config || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", variables, err)
		}
	}
}

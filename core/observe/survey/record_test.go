package survey

import (
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/config"
)

func TestAReaderPassesOverAProcessGroupsOwnJob(t *testing.T) {
	folder := t.TempDir()
	start := func(name string, private bool) {
		withdraw, err := Record(config.Config{JobsFolder: folder, Rendezvous: config.Rendezvous{File: "/" + name}, Token: name, Private: private})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(withdraw)
	}
	find := func(reads bool) string {
		settings := config.Config{JobsFolder: folder, Reads: reads}
		if err := Find(&settings, func(string) string { return "" }); err != nil {
			return err.Error()
		}
		return settings.Token
	}
	start("group", true)
	if found := find(true); found != "group" {
		t.Errorf("with one job, a reader found %q", found)
	}
	start("stores", false)
	if found := find(true); found != "stores" {
		t.Errorf("a reader found %q", found)
	}
	if found := find(false); !strings.Contains(found, "2 jobs") {
		t.Errorf("a survey found %q", found)
	}
}

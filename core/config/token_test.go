package config

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestRacingRanksAgreeOnOnePrivateToken(t *testing.T) {
	home := t.TempDir()
	tokens := make([]string, 16)
	var ranks sync.WaitGroup
	for i := range tokens {
		ranks.Go(func() {
			c, err := resolve(home, pair+meet, nil)
			if tokens[i] = c.Token; err != nil {
				t.Error(err)
			}
		})
	}
	ranks.Wait()
	if len(slices.Compact(tokens)) != 1 || len(tokens[0]) < 26 {
		t.Errorf("the tokens are %q", tokens)
	}
	files, err := os.ReadDir(filepath.Join(home, ".config/gradwire"))
	if err != nil || len(files) != 1 {
		t.Fatalf("the folder holds %v: %v", files, err)
	}
	if info, err := files[0].Info(); err != nil || info.Mode() != 0o600 {
		t.Errorf("the file is %v: %v", info, err)
	}
	if other, _ := resolve(t.TempDir(), pair+meet, nil); other.Token == tokens[0] {
		t.Error("another user got the same token")
	}
}

func TestAGivenTokenNeedsNoFile(t *testing.T) {
	for argument, want := range map[string]string{"": "variable", "argument": "argument"} {
		c, err := resolve("", pair+meet+"GRADWIRE_TOKEN=variable", func(a *Arguments) { a.Token = argument })
		if err != nil || c.Token != want {
			t.Errorf("got %q and %v, want %q", c.Token, err, want)
		}
	}
}

func TestTokenFiles(t *testing.T) {
	const secret = "hunter2"
	file := func(content string, mode os.FileMode) func(string) error {
		return func(path string) error {
			return errors.Join(os.WriteFile(path, []byte(content), mode), os.Chmod(path, mode))
		}
	}
	for _, test := range []struct {
		name      string
		create    func(path string) error
		complaint string
	}{
		{"private", file(" "+secret+"\n", 0o400), ""},
		{"readable by the group", file(secret, 0o640), "chmod 600"},
		{"writable by others", file(secret, 0o602), "chmod 600"},
		{"blank", file("\n", 0o600), "empty"},
		{"huge", file(strings.Repeat(secret, 1000), 0o600), "over 4096 bytes"},
		{"pipe", func(path string) error { return syscall.Mkfifo(path, 0o600) }, "not a regular file"},
		{"dangling link", func(path string) error { return os.Symlink("missing", path) }, "GRADWIRE_TOKEN"},
	} {
		t.Run(test.name, func(t *testing.T) {
			base := t.TempDir()
			path := filepath.Join(base, "gradwire", "token")
			if err := errors.Join(os.Mkdir(filepath.Dir(path), 0o700), test.create(path)); err != nil {
				t.Fatal(err)
			}
			c, err := resolve("", pair+meet+"XDG_CONFIG_HOME="+base, nil)
			if test.complaint == "" {
				if err != nil || c.Token != secret {
					t.Errorf("got %q and %v", c.Token, err)
				}
			} else if status.CodeOf(err) != status.Config || !strings.Contains(err.Error(), test.complaint) || strings.Contains(err.Error(), secret) {
				t.Errorf("got %v, want %q and no secret", err, test.complaint)
			}
		})
	}
}

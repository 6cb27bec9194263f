package config

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gradwire/gradwire/core/base/status"
)

const maxTokenFileBytes = 4096

// resolveToken never makes a setting of the token, since a setting prints its text.
func (c *Config) resolveToken(arguments Arguments, env environment) error {
	c.Token = cmp.Or(arguments.Token, env("GRADWIRE_TOKEN"))
	if c.Token != "" || c.Alone() && !c.AloneWithReaders {
		return nil
	}
	path, err := tokenPath(env)
	if err != nil {
		return err
	}
	c.Token, err = readToken(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = createToken(path); err == nil {
			c.Token, err = readToken(path)
		}
	}
	if err != nil {
		return status.Errorf(status.Config, "cannot use the token file %q: %v; "+
			"to do without the file, set GRADWIRE_TOKEN to the same secret for every process", path, err)
	}
	return nil
}

func tokenPath(env environment) (string, error) {
	folder, err := env.userFolder("XDG_CONFIG_HOME", ".config", "GRADWIRE_TOKEN")
	return filepath.Join(folder, "token"), err
}

func readToken(path string) (string, error) {
	// Without O_NONBLOCK, opening a named pipe would wait for ever.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	switch {
	case err != nil:
		return "", err
	case !info.Mode().IsRegular():
		return "", errors.New("it is not a regular file, so remove it")
	case info.Mode().Perm()&0o077 != 0:
		return "", fmt.Errorf("its mode %04o lets other users at it, so delete it or run chmod 600 on it", info.Mode().Perm())
	case info.Size() > maxTokenFileBytes:
		return "", fmt.Errorf("it is over %d bytes, so delete it to get a new one", maxTokenFileBytes)
	}
	content, err := io.ReadAll(io.LimitReader(file, maxTokenFileBytes))
	if err != nil {
		return "", err
	}
	token := strings.TrimSpace(string(content))
	if token == "" {
		return "", errors.New("it is empty, so delete it to get a new one")
	}
	return token, nil
}

// createToken publishes a finished file with link, which never replaces one, on NFS too. So of many processes
// that race, one wins, and none sees half a token.
func createToken(path string) error {
	folder := filepath.Dir(path)
	if err := os.MkdirAll(folder, 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(folder, ".token-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(draft.Name()) }()
	_, err = draft.WriteString(rand.Text() + "\n")
	if err = errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	if err := os.Link(draft.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

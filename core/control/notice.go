package control

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"syscall"

	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/forkguard"
	"github.com/gradwire/gradwire/core/status"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

const (
	noticeMagic    = "gradwire rendezvous\n"
	maxNoticeBytes = 64 << 10
)

// notice is the content of a rendezvous file. A stale one is harmless: no listener proves its job's ID.
type notice struct {
	Job    handshake.JobID `json:"job"`
	Hosts  []string        `json:"hosts"`
	Port   string          `json:"port"`
	HostID string          `json:"host_id"`
}

// publish writes the file and holds a lock on it, which tells a live scheduler's file from a stale one.
func publish(rendezvous config.Rendezvous, content notice) (withdraw func(), err error) {
	file, closeFile, err := lockFile(rendezvous.File)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return nil, taken(rendezvous)
	}
	if err == nil {
		if err = overwrite(file, content); err != nil {
			closeFile()
		}
	}
	if err != nil {
		return nil, status.Errorf(status.Config, "cannot write the rendezvous file %q: %v; "+
			"set GRADWIRE_RENDEZVOUS to a new file in a folder that every process shares", rendezvous.File, err)
	}
	return func() {
		_ = os.Remove(rendezvous.File)
		closeFile()
	}, nil
}

func lockFile(path string) (*os.File, func(), error) {
	for {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|syscall.O_NONBLOCK, 0o600)
		if err != nil {
			return nil, nil, err
		}
		closeFile := forkguard.Track(file)
		// Some shared file systems have no locks. There, a second scheduler goes unnoticed.
		if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB); errors.Is(err, syscall.EWOULDBLOCK) {
			closeFile()
			return nil, nil, err
		}
		locked, err := file.Stat()
		if err != nil {
			closeFile()
			return nil, nil, err
		}
		if current, err := os.Stat(path); err == nil && os.SameFile(locked, current) {
			return file, closeFile, nil
		}
		closeFile() // its last holder removed it meanwhile
	}
}

var errForeignFile = errors.New("it exists and is not a rendezvous file")

// readOwn returns what follows the magic line, of a file that is empty or ours.
func readOwn(file *os.File) ([]byte, error) {
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errForeignFile
	}
	content, err := io.ReadAll(io.LimitReader(file, maxNoticeBytes))
	body, ours := bytes.CutPrefix(content, []byte(noticeMagic))
	if err == nil && !ours && len(content) > 0 {
		err = errForeignFile
	}
	return body, err
}

func overwrite(file *os.File, content notice) error {
	if _, err := readOwn(file); err != nil {
		return err
	}
	encoded, _ := json.Marshal(content) // plain data
	if err := file.Truncate(0); err != nil {
		return err
	}
	if _, err := file.WriteAt(append([]byte(noticeMagic), encoded...), 0); err != nil {
		return err
	}
	return file.Sync() // which shows it to other hosts
}

func readNotice(path string) (content notice, err error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return content, err
	}
	defer file.Close()
	body, err := readOwn(file)
	if err == nil && (json.Unmarshal(body, &content) != nil || content.Job == handshake.JobID{}) {
		err = errors.New("the rendezvous file is incomplete")
	}
	return content, err
}

package control

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/gradwire/gradwire/core/base/forkguard"
	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/transport/handshake"
)

const (
	noticeMagic    = "gradwire rendezvous\n"
	maxNoticeBytes = 64 << 10
)

// notice says where a scheduler listens, in a rendezvous file or in torch's store. A stale one is harmless, since the handshake refuses a listener
// whose job has another ID.
type notice struct {
	Job    handshake.JobID `json:"job"`
	Hosts  []string        `json:"hosts"`
	Port   string          `json:"port"`
	HostID string          `json:"host_id"`
	// Voters are the members' addresses, once the scheduler is replicated. Any of Hosts stands for an empty host.
	Voters []string `json:"voters,omitempty"`
	// knocked is true if a process on another host has answered this notice.
	knocked bool
}

// knock is the line with which another host answers. It names the job, since it may land in the next one's file.
func (n notice) knock() []byte {
	return fmt.Appendf(nil, "\nanother host wants to join %x\n", n.Job[:])
}

// voters lists every address at which a voter may answer.
func (n notice) voters() (addresses []string) {
	for _, address := range n.Voters {
		if !strings.HasPrefix(address, ":") {
			addresses = append(addresses, address)
			continue
		}
		for _, name := range n.Hosts {
			addresses = append(addresses, net.JoinHostPort(name, address[1:]))
		}
	}
	return addresses
}

// A noticeFile is locked while its scheduler lives, which tells it from a stale one. Voters share the lock.
type noticeFile struct {
	*os.File
	unlock func()
}

func publish(rendezvous config.Rendezvous, content notice) (*noticeFile, error) {
	file, unlock, err := lockFile(rendezvous.File)
	if errors.Is(err, syscall.EWOULDBLOCK) {
		return nil, taken(rendezvous)
	}
	if err != nil {
		return nil, unwritable(rendezvous.File, err)
	}
	published := &noticeFile{file, unlock}
	if err := published.write(content); err != nil {
		unlock()
		return nil, err
	}
	return published, nil
}

// shareFile opens a running job's file. It returns nil if this host does not have it.
func shareFile(path string, job handshake.JobID) *noticeFile {
	refreshFolder(path)
	if content, err := readNotice(path); err == nil && content.Job != job {
		return nil
	}
	file, err := os.OpenFile(path, os.O_RDWR|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	shared := &noticeFile{file, forkguard.Track(file)}
	shared.share()
	return shared
}

// share ignores a file system without locks, where a scheduler that starts asks the file's voters instead.
func (f *noticeFile) share() { _ = syscall.Flock(int(f.Fd()), syscall.LOCK_SH|syscall.LOCK_NB) }

func (f *noticeFile) write(content notice) error {
	if err := overwrite(f.File, content); err != nil {
		return unwritable(f.Name(), err)
	}
	return nil
}

func (f *noticeFile) withdraw() {
	_ = os.Remove(f.Name())
	f.unlock()
}

func unwritable(path string, cause error) error {
	return status.Errorf(status.Config, "cannot write the rendezvous file %q: %v; "+
		"set GRADWIRE_RENDEZVOUS to a new file in a folder that every process shares", path, cause)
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
	content, err := io.ReadAll(io.NewSectionReader(file, 0, maxNoticeBytes))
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
	text := fmt.Appendf(nil, "%s%s\n", noticeMagic, encoded)
	// Cut afterwards, or a knock could land first in the emptied file and make it look foreign.
	if _, err := file.WriteAt(text, 0); err != nil {
		return err
	}
	if err := file.Truncate(int64(len(text))); err != nil {
		return err
	}
	return file.Sync() // which shows it to other hosts
}

// refreshFolder makes an NFS client ask its server whether the file's folder has changed. Until then, or for up to a
// minute, it repeats its last answer about the name: that there is no such file, or that it is an earlier job's.
func refreshFolder(path string) {
	if folder, err := os.OpenFile(filepath.Dir(path), os.O_RDONLY|syscall.O_DIRECTORY, 0); err == nil {
		_ = folder.Close()
	}
}

func parseNotice(line []byte) (content notice, err error) {
	if json.Unmarshal(line, &content) != nil || content.Job == (handshake.JobID{}) {
		err = errors.New("the rendezvous file is incomplete")
	}
	return content, err
}

func readNotice(path string) (content notice, err error) {
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return content, err
	}
	defer file.Close()
	body, err := readOwn(file)
	line, _, _ := bytes.Cut(body, []byte("\n"))
	if err == nil {
		content, err = parseNotice(line)
	}
	content.knocked = bytes.Contains(body, content.knock())
	return content, err
}

// knockAt asks the scheduler of a notice to listen on more than loopback. A stale file takes no harm from it.
func knockAt(path string, content notice) error {
	if content.knocked {
		return nil
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(content.knock())
	return errors.Join(err, file.Close())
}

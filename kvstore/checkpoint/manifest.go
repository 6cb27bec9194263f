package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
)

const (
	formatName = "gradwire-checkpoint"
	// formatVersion is the newest that this release reads, and the one that it writes.
	formatVersion = 2

	// maxManifestBytes is for version 1, whose manifest lists the keys.
	maxManifestBytes = 256 << 20

	// Every version starts and ends like this, so that any release can tell a damaged manifest
	// from a newer one. The checksum covers all that comes before the trailer.
	manifestMagic   = `{"format":"` + formatName + `",`
	manifestTrailer = `,"crc32c":"%s"}` + "\n"
)

// manifest is the JSON file that names the current data files.
type manifest struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	// Files is absent if there is a Chain, so that no other tool takes the base for the present weights.
	Files layerFiles   `json:"files,omitempty"`
	Chain []layerFiles `json:"chain,omitempty"`
	// Sections are in version 1 alone. Later they are the lines of each layer's list of keys.
	Sections []json.RawMessage `json:"sections,omitempty"`
	CRC32C   string            `json:"crc32c,omitempty"`
}

// layerFiles are the files of one save, by role.
type layerFiles map[string]fileRecord

// fileRecord names one data file in the manifest's folder.
type fileRecord struct {
	Name   string `json:"name"`
	Bytes  int64  `json:"bytes"`
	CRC32C string `json:"crc32c"`
}

func (l layerFiles) bytes() (total int64) {
	for _, record := range l {
		total += record.Bytes
	}
	return total
}

// layers has the base, and then each delta.
func (m *manifest) layers() []layerFiles {
	if len(m.Chain) > 0 {
		return m.Chain
	}
	return []layerFiles{m.Files}
}

// names is empty for a nil manifest.
func (m *manifest) names() (names []string) {
	for i := 0; m != nil && i < len(m.layers()); i++ {
		for _, record := range m.layers()[i] {
			names = append(names, record.Name)
		}
	}
	return names
}

func (m *manifest) encode(out io.Writer) error {
	text, err := json.Marshal(m)
	if err == nil {
		_, err = out.Write(seal(bytes.TrimSuffix(text, []byte("}"))))
	}
	return err
}

// seal closes an open JSON object with its checksum.
func seal(body []byte) []byte {
	return fmt.Appendf(body, manifestTrailer, checksumText(crc32.Checksum(body, castagnoli)))
}

func checkSeal(text []byte) error {
	if start := min(len(text), len(manifestMagic)); string(text[:start]) != manifestMagic[:start] {
		return errors.New("it is corrupt, or is not a gradwire manifest")
	}
	end := max(len(text)-len(seal(nil)), 0)
	if !bytes.Equal(seal(text[:end:end]), text) {
		return errors.New("it is truncated or corrupt: its checksum does not match")
	}
	return nil
}

// decodeManifest checks all but the sections.
func decodeManifest(text []byte) (*manifest, error) {
	if err := checkSeal(text); err != nil {
		return nil, err
	}
	if err := checkVersion(text); err != nil {
		return nil, err
	}
	m := &manifest{}
	if err := decodeStrictly(text, m); err != nil {
		return nil, err
	}
	if m.Files != nil && m.Chain != nil || m.Version == 1 && m.Chain != nil || m.Version > 1 && m.Sections != nil {
		return nil, fmt.Errorf("its fields are not those of version %d", m.Version)
	}
	for _, files := range m.layers() {
		if _, found := files[keysRole]; found != (m.Version > 1) {
			return nil, fmt.Errorf("its files are not those of version %d", m.Version)
		}
		for role, record := range files {
			if _, named := splitName(record.Name); named != role || role == draftRole || role == "" {
				return nil, fmt.Errorf("it names %q, which is not a checkpoint's %s file", record.Name, role)
			}
		}
	}
	return m, nil
}

// checkVersion runs before strict decoding, which would blame some field of a newer release's instead of the release.
func checkVersion(text []byte) error {
	var versioned struct{ Version int }
	if err := json.Unmarshal(text, &versioned); err != nil {
		return malformed(err)
	}
	if versioned.Version > formatVersion {
		return fmt.Errorf("it has format version %d, and this release reads up to %d; upgrade gradwire",
			versioned.Version, formatVersion)
	}
	if versioned.Version < 1 {
		return errors.New("it has no valid format version")
	}
	return nil
}

// decodeStrictly refuses unknown fields: to skip one would be to lose state silently.
func decodeStrictly(text []byte, into any) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(into); err != nil {
		return malformed(err)
	}
	return nil
}

func malformed(cause error) error { return fmt.Errorf("it is malformed: %w", cause) }

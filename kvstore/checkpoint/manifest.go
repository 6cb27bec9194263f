package checkpoint

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
)

const (
	formatName = "gradwire-checkpoint"
	// formatVersion is the newest that this release reads, and the one that it writes.
	formatVersion = 1

	maxManifestBytes = 256 << 20

	// Every version starts and ends like this, so that any release can tell a damaged manifest
	// from a newer one. The checksum covers all that comes before the trailer.
	manifestMagic   = `{"format":"` + formatName + `",`
	manifestTrailer = `,"crc32c":"%s"}` + "\n"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func checksumText(sum uint32) string { return fmt.Sprintf("%08x", sum) }

// manifest is the JSON file that names the current data files and says what is in them.
type manifest struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	Files   struct {
		Weights fileRecord `json:"weights"`
		State   fileRecord `json:"state"`
	} `json:"files"`
	Sections []json.RawMessage `json:"sections"`
	CRC32C   string            `json:"crc32c,omitempty"`
}

// fileRecord names one data file in the manifest's folder.
type fileRecord struct {
	Name   string `json:"name"`
	Bytes  int64  `json:"bytes"`
	CRC32C string `json:"crc32c"`
}

// records is in the order of fileSuffixes.
func (m *manifest) records() [fileCount]*fileRecord {
	return [...]*fileRecord{weightsFile: &m.Files.Weights, stateFile: &m.Files.State}
}

func (m *manifest) encode() ([]byte, error) {
	text, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	text = seal(bytes.TrimSuffix(text, []byte("}")))
	if len(text) > maxManifestBytes {
		return nil, fmt.Errorf("the list of keys takes %d bytes; the limit is %d", len(text), maxManifestBytes)
	}
	return text, nil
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

// decodeManifest checks all but the sections' bodies.
func decodeManifest(text []byte) (*manifest, error) {
	if err := checkSeal(text); err != nil {
		return nil, err
	}
	if err := checkSupported(text); err != nil {
		return nil, err
	}
	decoded := &manifest{}
	if err := decodeStrictly(text, decoded); err != nil {
		return nil, err
	}
	for kind, record := range decoded.records() {
		if suffixOf(record.Name) != fileSuffixes[kind] {
			return nil, fmt.Errorf("it names %q, which is not a checkpoint's %s file", record.Name, fileSuffixes[kind])
		}
	}
	return decoded, nil
}

// checkSupported looks only at the version and the section types. It runs before strict decoding,
// which would blame some field of a newer release's instead of the release.
func checkSupported(text []byte) error {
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
	var typed struct{ Sections []sectionHead }
	if err := json.Unmarshal(text, &typed); err != nil {
		return malformed(err)
	}
	for _, section := range typed.Sections {
		if sectionDecoders[section.Type] == nil {
			return fmt.Errorf("it has a section of type %q, which this release cannot read; upgrade gradwire", section.Type)
		}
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

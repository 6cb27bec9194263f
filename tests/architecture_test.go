package tests

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	repository  = os.DirFS("..")
	sourceRoots = []string{"benchmarks", "capi", "core", "kvstore", "tests"}
	// A path is code with a slash or a source file's ending in it.
	pathPattern = regexp.MustCompile(`^[\w.]+(/[\w./-]*|\.(go|py|c|h|hpp))$`)
)

// inArchitecture returns the first group of each match in docs/architecture.md.
func inArchitecture(t *testing.T, pattern string) (found []string) {
	text, err := fs.ReadFile(repository, "docs/architecture.md")
	if err != nil {
		t.Fatal(err)
	}
	for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(text, -1) {
		found = append(found, string(match[1]))
	}
	if len(found) == 0 {
		t.Fatalf("nothing in docs/architecture.md matches %s", pattern)
	}
	return found
}

func codeSpans(t *testing.T) []string { return inArchitecture(t, "`([^`]+)`") }

func TestTheArchitectureNamesEveryPackage(t *testing.T) {
	named := codeSpans(t)
	for _, root := range sourceRoots {
		err := fs.WalkDir(repository, root, func(name string, _ fs.DirEntry, err error) error {
			if folder := path.Dir(name); strings.HasSuffix(name, ".go") && !slices.Contains(named, folder) {
				t.Errorf("docs/architecture.md does not name %s", folder)
				named = append(named, folder) // to report it once
			}
			return err
		})
		if err != nil {
			t.Fatal(err)
		}
	}
}

func TestEveryPathInTheArchitectureExists(t *testing.T) {
	paths := slices.DeleteFunc(codeSpans(t), func(code string) bool { return !pathPattern.MatchString(code) })
	for _, link := range inArchitecture(t, `\]\(([^)#]+)`) {
		paths = append(paths, path.Join("docs", link))
	}
	for _, name := range paths {
		if _, err := fs.Stat(repository, path.Clean(name)); err != nil {
			t.Errorf("docs/architecture.md names %s: %v", name, err)
		}
	}
}

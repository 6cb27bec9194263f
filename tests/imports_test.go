// Package tests holds the Go code to the rules that no one package can check.
package tests

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/gradwire/gradwire/"

var (
	purePackages  = []string{"core/cluster", "kvstore/optim", "kvstore/placement", "kvstore/round", "kvstore/rows", "kvstore/compress"}
	impureImports = []string{"net", "os", "time", "syscall", "sync", "golang.org/x/sys"}
)

func within(name, root string) bool { return name == root || strings.HasPrefix(name, root+"/") }

// layer is higher for a package that may import more.
func layer(name string) int {
	switch {
	case name == "capi":
		return 5
	case name == "kvstore":
		return 4
	case within(name, "kvstore"):
		return 3
	case name == "core/collective":
		return 2
	case name == "core":
		return 1
	}
	return 0
}

// importsByPackage reads the files of every architecture, and leaves out tests.
func importsByPackage(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	for _, root := range []string{"capi", "core", "kvstore"} {
		err := fs.WalkDir(os.DirFS(".."), root, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), "../"+name, nil, parser.ImportsOnly)
			if err != nil {
				return err
			}
			for _, imported := range file.Imports {
				imports[path.Dir(name)] = append(imports[path.Dir(name)], strings.Trim(imported.Path.Value, `"`))
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return imports
}

func TestImportsPointOneWay(t *testing.T) {
	for name, imports := range importsByPackage(t) {
		for _, imported := range imports {
			if own, ours := strings.CutPrefix(imported, module); ours && layer(own) > layer(name) {
				t.Errorf("%s imports %s, which is above it", name, own)
			}
		}
	}
}

func TestPurePackagesHaveNoIOOrClock(t *testing.T) {
	imports := importsByPackage(t)
	for _, name := range purePackages {
		if len(imports[name]) == 0 {
			t.Errorf("%s was not found", name)
		}
		for _, imported := range imports[name] {
			if slices.ContainsFunc(impureImports, func(root string) bool { return within(imported, root) }) {
				t.Errorf("%s imports %s", name, imported)
			}
		}
	}
}

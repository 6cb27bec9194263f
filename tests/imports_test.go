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
	libraryRoots  = []string{"capi", "core", "kvstore"}
	purePackages  = []string{"core/scheduler", "core/scheduler/quorum", "core/collective/schedule", "kvstore/optim", "kvstore/placement", "kvstore/shard", "kvstore/shard/rounds", "kvstore/server/directory", "kvstore/storage", "kvstore/rows", "kvstore/compress"}
	impureImports = []string{"net", "os", "time", "syscall", "sync", "golang.org/x/sys"}
)

func within(name, root string) bool { return name == root || strings.HasPrefix(name, root+"/") }

// readLayers lists the Go packages in each row of the first table of docs/architecture.md, from the bottom up.
func readLayers(t *testing.T) (layers [][]string) {
	table := inArchitecture(t, `(?m)^\|---.*\n((?:\|.*\n)+)`)[0]
	for row := range strings.Lines(table) {
		var packages []string
		for name := range strings.SplitSeq(strings.Split(row, "|")[1], "`") {
			if slices.ContainsFunc(libraryRoots, func(root string) bool { return within(name, root) }) {
				packages = append(packages, name)
			}
		}
		layers = append(layers, packages)
	}
	slices.Reverse(layers)
	return layers
}

// importsByPackage reads the files of every architecture, and leaves out tests.
func importsByPackage(t *testing.T) map[string][]string {
	imports := map[string][]string{}
	for _, root := range libraryRoots {
		err := fs.WalkDir(os.DirFS(".."), root, func(name string, _ fs.DirEntry, err error) error {
			if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
				return err
			}
			file, err := parser.ParseFile(token.NewFileSet(), "../"+name, nil, parser.ImportsOnly)
			if err != nil {
				return err
			}
			list := imports[path.Dir(name)]
			for _, imported := range file.Imports {
				list = append(list, strings.Trim(imported.Path.Value, `"`))
			}
			imports[path.Dir(name)] = list
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return imports
}

func TestImportsPointOneWay(t *testing.T) {
	packages, layers := importsByPackage(t), readLayers(t)
	delete(packages, "core/generate") // a module of its own, which the library does not import
	delete(packages, "core/generate/neon")
	layer := func(name string) int {
		return slices.IndexFunc(layers, func(row []string) bool { return slices.Contains(row, name) })
	}
	for _, name := range slices.Concat(layers...) {
		if _, found := packages[name]; !found {
			t.Errorf("%s has a layer, but was not found", name)
		}
	}
	for name, imports := range packages {
		if layer(name) < 0 {
			t.Errorf("%s has no row in docs/architecture.md; give it the lowest that is above its imports", name)
			continue
		}
		for _, imported := range imports {
			if own, ours := strings.CutPrefix(imported, module); ours && (layer(own) < 0 || layer(own) >= layer(name)) {
				t.Errorf("%s imports %s, which is not below it", name, own)
			}
		}
	}
}

func TestPurePackagesHaveNoIOOrClock(t *testing.T) {
	imports := importsByPackage(t)
	for _, name := range purePackages {
		if _, found := imports[name]; !found {
			t.Errorf("%s was not found", name)
		}
		for _, imported := range imports[name] {
			if slices.ContainsFunc(impureImports, func(root string) bool { return within(imported, root) }) {
				t.Errorf("%s imports %s", name, imported)
			}
		}
	}
}

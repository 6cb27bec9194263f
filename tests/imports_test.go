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

// layers go from the bottom up. A package may import only those of lower layers.
var layers = [][]string{
	{"core/status", "core/fifo", "core/forkguard"},
	{"core/tensor", "core/buffer", "core/host", "core/cluster", "core/trace"},
	{"core/wire", "core/reduce", "core/config"},
	{"core/transport"},
	{"core/transport/handshake", "core/transport/loopback", "core/transport/shm", "core/transport/tcp", "core/transport/rdma",
		"core/engine", "core/metrics"},
	{"core/mesh", "core/control"},
	{"core/survey"},
	{"core"},
	{"core/collective"},
	{"kvstore/placement", "kvstore/round", "kvstore/rows", "kvstore/optim", "kvstore/compress"},
	{"kvstore/table", "kvstore/feedback"},
	{"kvstore/protocol", "kvstore/checkpoint"},
	{"kvstore/server"},
	{"kvstore"},
	{"capi", "core/generate"},
}

// layer is -1 for a package that has none.
func layer(name string) int {
	return slices.IndexFunc(layers, func(packages []string) bool { return slices.Contains(packages, name) })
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
	packages := importsByPackage(t)
	for _, name := range slices.Concat(layers...) {
		if _, found := packages[name]; !found {
			t.Errorf("%s has a layer, but was not found", name)
		}
	}
	for name, imports := range packages {
		if layer(name) < 0 {
			t.Errorf("%s has no layer; give it the lowest that is above its imports", name)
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

module github.com/gradwire/gradwire

go 1.26.0

require (
	github.com/klauspost/cpuid/v2 v2.4.2
	github.com/valyala/bytebufferpool v1.0.0
	go.uber.org/goleak v1.3.0
	golang.org/x/sys v0.51.0
	gonum.org/v1/gonum v0.17.0
	pgregory.net/rapid v1.3.0
)

require (
	github.com/anishathalye/porcupine v1.3.1
	go.etcd.io/bbolt v1.5.1
	go.etcd.io/raft/v3 v3.7.0
	google.golang.org/protobuf v1.36.11
)

require github.com/zeebo/xxh3 v1.2.1

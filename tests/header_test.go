package tests

import (
	"os"
	"regexp"
	"strconv"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/core/collective"
	"github.com/gradwire/gradwire/core/config"
	"github.com/gradwire/gradwire/core/reduce"
	"github.com/gradwire/gradwire/core/wire"
	"github.com/gradwire/gradwire/kvstore/rows"
	"github.com/gradwire/gradwire/kvstore/server"
	"github.com/gradwire/gradwire/kvstore/storage/table"
	"github.com/gradwire/gradwire/kvstore/worker"
)

var goConstants = map[string]int{
	"OK": int(status.OK), "PENDING": int(status.Pending), "ERR_ARGUMENT": int(status.Argument), "ERR_FORK": int(status.Fork),
	"ERR_CANCELLED": int(status.Cancelled), "ERR_MISMATCH": int(status.Mismatch), "ERR_CONFIG": int(status.Config),
	"ERR_AUTH": int(status.Auth), "ERR_RESOURCE": int(status.Resource), "ERR_PEER_LOST": int(status.PeerLost),
	"ERR_TIMEOUT": int(status.Timeout), "ERR_INTERNAL": int(status.Internal),

	"FLOAT32": int(tensor.Float32), "FLOAT64": int(tensor.Float64), "FLOAT16": int(tensor.Float16), "BFLOAT16": int(tensor.BFloat16),
	"INT8": int(tensor.Int8), "UINT8": int(tensor.Uint8), "INT16": int(tensor.Int16), "INT32": int(tensor.Int32),
	"INT64": int(tensor.Int64), "BOOL": int(tensor.Bool),

	"SUM": int(reduce.Sum), "MEAN": int(reduce.Mean), "MIN": int(reduce.Min), "MAX": int(reduce.Max), "PROD": int(reduce.Prod),
	"BAND": int(reduce.And), "BOR": int(reduce.Or), "BXOR": int(reduce.Xor),

	"ALLREDUCE": int(collective.AllReduce), "BROADCAST": int(collective.Broadcast), "ALLGATHER": int(collective.AllGather),
	"REDUCE": int(collective.Reduce), "REDUCE_SCATTER": int(collective.ReduceScatter), "GATHER": int(collective.Gather),
	"SCATTER": int(collective.Scatter), "ALLTOALL": int(collective.AllToAll), "SEND": int(collective.Send), "RECV": int(collective.Receive),
	"STAND_IN": int(collective.StandIn),

	"MAX_COMMAND_BYTES": wire.MaxPayloadBytes, "ALL_SERVERS": worker.AllServers,
	"EVENT_UPDATE": int(server.UpdateEvent), "EVENT_COMMAND": int(server.CommandEvent),

	"ZEROS": int(table.Zeros), "UNIFORM": int(table.Uniform), "NORMAL": int(table.Normal), "MAX_ROW_ELEMENTS": table.MaxWidth,

	"POOL_SUM": int(rows.Sum), "POOL_MEAN": int(rows.Mean), "POOL_MAX": int(rows.Max),

	"UNSET": config.Unset, "MAX_NDIM": tensor.MaxDimensions,
}

func TestTheHeadersConstantsAreThoseOfTheCode(t *testing.T) {
	header, err := os.ReadFile("../include/gradwire.h")
	if err != nil {
		t.Fatal(err)
	}
	declared := map[string]bool{}
	for _, match := range regexp.MustCompile(`(?m)^(?:#define| +) ?GW_(\w+) (?:= |\()?(-?\d+)`).FindAllStringSubmatch(string(header), -1) {
		name, value := match[1], match[2]
		declared[name] = true
		if ours, listed := goConstants[name]; !listed {
			t.Errorf("GW_%s is missing from this test's table", name)
		} else if strconv.Itoa(ours) != value {
			t.Errorf("GW_%s is %s in the header, and %d in Go", name, value, ours)
		}
	}
	for name := range goConstants {
		if !declared[name] {
			t.Errorf("the header does not declare GW_%s", name)
		}
	}
}

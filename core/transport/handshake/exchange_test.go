package handshake

import (
	"strings"
	"testing"

	"github.com/gradwire/gradwire/core/base/status"
)

func TestTwoProcessesAgreeOnAKeyThatAThirdDoesNotGet(t *testing.T) {
	var private, public [3]string
	for i := range private {
		var err error
		private[i] = strings.Repeat("123"[i:i+1], 64)
		public[i], err = PublicKey(private[i])
		must(t, err)
	}
	shared := func(own, peer int) string {
		key, err := SharedKey(private[own], public[peer])
		must(t, err)
		return key
	}
	if key := shared(0, 1); len(key) != 64 || key != shared(1, 0) || key == shared(2, 0) || key == shared(2, 1) {
		t.Errorf("got %q and %q", key, shared(1, 0))
	}
	for _, bad := range [][2]string{{"", public[0]}, {private[0] + "x", public[0]}, {private[0], "12"}, {private[0], strings.Repeat("0", 64)}} {
		if _, err := SharedKey(bad[0], bad[1]); status.CodeOf(err) != status.Argument {
			t.Errorf("%q: %v", bad, err)
		}
	}
}

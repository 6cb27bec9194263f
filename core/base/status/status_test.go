package status

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"testing"
)

func TestAFailureKeepsItsCodeAndContextOverTheWire(t *testing.T) {
	for failure, want := range map[error]Code{
		fmt.Errorf("key 3: %w", Errorf(Mismatch, "shapes differ")): Mismatch,
		errors.New("it has no code"):                               Internal,
		nil:                                                        OK,
	} {
		encoded, _ := json.Marshal(From(failure))
		var decoded *Error
		if err := json.Unmarshal(encoded, &decoded); err != nil {
			t.Fatal(err)
		}
		if got := decoded.Err(); CodeOf(got) != want || fmt.Sprint(got) != fmt.Sprint(failure) {
			t.Errorf("%v came back as %v, with code %d", failure, got, CodeOf(got))
		}
	}
}

func TestAPanicInAGoroutineBecomesAnError(t *testing.T) {
	failures := make(chan error)
	Go(func(err error) { failures <- err }, func() { panic("a planted bug") })
	err := <-failures
	if CodeOf(err) != Internal || !strings.Contains(err.Error(), "a planted bug") || !strings.Contains(err.Error(), "status_test.go") {
		t.Errorf("the error lacks its code, the cause or the stack: %v", err)
	}
}

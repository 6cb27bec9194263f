package optim

import (
	"math"
	"slices"
	"strings"

	"github.com/gradwire/gradwire/core/base/status"
)

// A class is a kind of optimizer. To add one, write its file and list it in classes.
type class struct {
	name string
	// The order and the defaults of settings are part of the wire format.
	settings []setting
	// slotNames are part of the checkpoint format.
	slotNames []string
	// coasts says that momentum goes on moving the weights at a rate of 0.
	coasts bool
	// rowWise says that each slot has one element for each row of the weights.
	rowWise bool
	// newRule is given every setting, each within its domain.
	newRule func(values map[string]float64) (rule, error)
}

var classes = []*class{
	sgdClass, adamClass, adamWClass, adagradClass, rmspropClass, ftrlClass, sparseAdamClass, rowWiseAdagradClass,
	mxnetSGDClass, mxnetNAGClass, mxnetAdamClass, mxnetAdagradClass, mxnetRMSpropClass, mxnetFTRLClass,
}

// A rule is a class's formula with its hyperparameters bound.
type rule interface {
	slots() uint8
	// apply does the work of Settings.Apply, with the gradient multiplied by scale. Fresh slots hold zeros. The
	// update is passed by value, since a pointer would escape to the heap.
	apply(kernels *kernelSet, u Update, scale float64)
}

type setting struct {
	name      string
	byDefault float64
	domain    *domain
}

// withCommon adds the settings that every class has. A max_grad_norm of 0 means none.
func withCommon(own ...setting) []setting {
	return append(own, setting{"rescale_grad", 1, finite}, setting{"average", 0, flag}, setting{"max_grad_norm", 0, nonNegative})
}

// A domain is the values that a setting may take. None holds NaN or an infinity.
type domain struct {
	description string
	contains    func(float64) bool
}

var (
	finite      = &domain{"finite", func(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }}
	nonNegative = &domain{"finite and at least 0", func(x float64) bool { return 0 <= x && x <= math.MaxFloat64 }}
	upToOne     = &domain{"from 0 to 1", func(x float64) bool { return 0 <= x && x <= 1 }}
	belowOne    = &domain{"at least 0 and below 1", func(x float64) bool { return 0 <= x && x < 1 }}
	flag        = &domain{"false (0) or true (1)", func(x float64) bool { return x == 0 || x == 1 }}
)

// SlotNames names a class's state by slot index, as torch does. It returns nil for an unknown class.
func SlotNames(class string) []string {
	found, err := findClass(class)
	if err != nil {
		return nil
	}
	return slices.Clone(found.slotNames)
}

// RowWise reports whether a class keeps one element of state for each row of the weights, and not for each element.
func RowWise(name string) bool {
	index := slices.IndexFunc(classes, func(known *class) bool { return known.name == name })
	return index >= 0 && classes[index].rowWise
}

func findClass(name string) (*class, error) {
	var names []string
	for _, class := range classes {
		if class.name == name {
			return class, nil
		}
		names = append(names, class.name)
	}
	return nil, status.Errorf(status.Argument, "there is no optimizer %.64q: use one of %s", name, strings.Join(names, ", "))
}

// slotIf is a slot's bit, if it is used.
func slotIf(used bool, slot int) uint8 {
	if used {
		return 1 << slot
	}
	return 0
}

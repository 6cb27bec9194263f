package optim

import (
	"math"
	"testing"
)

// A reference is one weight under the published formulas, with its state kept by name.
type reference struct {
	weight float64
	state  values
}

func (r *reference) step(class string, v values, g, t float64) {
	g *= v["rescale_grad"]
	if v["average"] == 1 {
		g /= contributors
	}
	if v["maximize"] == 1 {
		g = -g
	}
	if class == "adamw" || v["decoupled_weight_decay"] == 1 {
		r.weight -= v["lr"] * v["weight_decay"] * r.weight
	} else {
		g += v["weight_decay"] * r.weight
	}
	map[string]func(v values, g, t float64){
		"sgd": r.sgd, "adam": r.adam, "adamw": r.adam, "adagrad": r.adagrad, "rmsprop": r.rmsprop, "ftrl": r.ftrl,
		"sparse_adam": r.sparseAdam,
	}[class](v, g, t)
}

func (r *reference) blend(name string, keep, value float64) float64 {
	r.state[name] = keep*r.state[name] + (1-keep)*value
	return r.state[name]
}

func (r *reference) sgd(v values, g, t float64) {
	if v["momentum"] != 0 {
		buffer := g
		if t > 1 {
			buffer = v["momentum"]*r.state["momentum_buffer"] + (1-v["dampening"])*g
		}
		r.state["momentum_buffer"] = buffer
		if v["nesterov"] == 1 {
			buffer = g + v["momentum"]*buffer
		}
		g = buffer
	}
	r.weight -= v["lr"] * g
}

func (r *reference) adam(v values, g, t float64) {
	mean, square := r.blend("exp_avg", v["beta1"], g), r.blend("exp_avg_sq", v["beta2"], g*g)
	if v["amsgrad"] == 1 {
		square = max(square, r.state["max_exp_avg_sq"])
		r.state["max_exp_avg_sq"] = square
	}
	mean, square = mean/(1-math.Pow(v["beta1"], t)), square/(1-math.Pow(v["beta2"], t))
	r.weight -= v["lr"] * mean / (math.Sqrt(square) + v["eps"])
}

func (r *reference) sparseAdam(v values, g, t float64) {
	mean, square := r.blend("exp_avg", v["beta1"], g), r.blend("exp_avg_sq", v["beta2"], g*g)
	stepSize := v["lr"] * math.Sqrt(1-math.Pow(v["beta2"], t)) / (1 - math.Pow(v["beta1"], t))
	r.weight -= stepSize * mean / (math.Sqrt(square) + v["eps"])
}

func (r *reference) adagrad(v values, g, t float64) {
	if t == 1 {
		r.state["sum"] = v["initial_accumulator_value"]
	}
	r.state["sum"] += g * g
	r.weight -= v["lr"] / (1 + (t-1)*v["lr_decay"]) * g / (math.Sqrt(r.state["sum"]) + v["eps"])
}

func (r *reference) rmsprop(v values, g, _ float64) {
	variance := r.blend("square_avg", v["alpha"], g*g)
	if v["centered"] == 1 {
		variance -= math.Pow(r.blend("grad_avg", v["alpha"], g), 2)
	}
	g /= math.Sqrt(variance) + v["eps"]
	if v["momentum"] != 0 {
		g += v["momentum"] * r.state["momentum_buffer"]
		r.state["momentum_buffer"] = g
	}
	r.weight -= v["lr"] * g
}

func (r *reference) ftrl(v values, g, t float64) {
	if t == 1 {
		// The first proximal term is centred on the starting weight.
		r.state["z"] = -v["beta"] / v["lr"] * r.weight
	}
	sigma := (math.Sqrt(r.state["n"]+g*g) - math.Sqrt(r.state["n"])) / v["lr"]
	r.state["z"] += g - sigma*r.weight
	r.state["n"] += g * g
	excess := math.Copysign(max(math.Abs(r.state["z"])-v["l1"], 0), r.state["z"])
	r.weight = -excess / ((v["beta"]+math.Sqrt(r.state["n"]))/v["lr"] + v["l2"])
}

func TestAHundredStepsMatchTheFormulas(t *testing.T) {
	for _, settings := range variants(t) {
		t.Run(settings.String(), func(t *testing.T) {
			matchReference[float32](t, settings, 2e-5)
			matchReference[float64](t, settings, 1e-12)
		})
	}
}

func matchReference[T float](t *testing.T, settings *Settings, tolerance float64) {
	const elements = 37
	random := seeded()
	m := newModel(normal[T](random, elements))
	references := make([]reference, elements)
	for i, weight := range m.weights {
		references[i] = reference{float64(weight), values{}}
	}
	for step := range 100 {
		gradient := normal[T](random, elements)
		m.step(best, settings, gradient)
		for i := range references {
			references[i].step(settings.Class(), settings.values, float64(gradient[i]), float64(step+1))
		}
	}
	require := func(name string, got T, want float64) {
		if !(math.Abs(float64(got)-want) <= tolerance*(1+math.Abs(want))) {
			t.Fatalf("%T %s is %v, want %v", got, name, got, want)
		}
	}
	for i, want := range references {
		require("weight", m.weights[i], want.weight)
		for slot, name := range SlotNames(settings.Class()) {
			state, used := want.state[name]
			if used != (settings.Slots()&(1<<slot) != 0) {
				t.Fatalf("the slots are %03b, but use of %s is %t", settings.Slots(), name, used)
			}
			if !used {
				state = -77
			}
			require(name, m.state[slot][i], state)
		}
	}
}

package main

// #include "shim.h"
import "C"

import (
	"cmp"
	"fmt"
	"sync"
	"unsafe"

	"github.com/gradwire/gradwire/core/base/tensor"
	"github.com/gradwire/gradwire/kvstore/rows"
)

var numberings = sync.Pool{New: func() any { return new(rows.Distinct) }}

//export go_distinct_ids
func go_distinct_ids(message *C.char, count C.size_t, firstIDs, firstDistinct, firstNumbers *C.gw_tensor, firstFound *C.size_t) C.gw_status {
	return guard(message, func() error {
		ids, idsErr := readTensors("ids", firstIDs, count)
		distinct, distinctErr := readTensors("distinct", firstDistinct, count)
		numbers, numbersErr := readTensors("numbers", firstNumbers, count)
		if err := cmp.Or(idsErr, distinctErr, numbersErr); err != nil {
			return err
		}
		if count > 0 && firstFound == nil {
			return null("found")
		}
		numbering, _ := numberings.Get().(*rows.Distinct)
		defer numberings.Put(numbering)
		for i := range ids {
			found, err := numbering.Number(ids[i], distinct[i], numbers[i])
			if err != nil {
				return err
			}
			unsafe.Slice(firstFound, count)[i] = C.size_t(found)
		}
		return nil
	})
}

// optionalTensors reads tensors of which any may be NULL. It keeps the first error.
type optionalTensors struct {
	extents []int64
	err     error
}

func (o *optionalTensors) read(name string, given *C.gw_tensor) tensor.Tensor {
	if given == nil || o.err != nil {
		return tensor.Tensor{}
	}
	var room [1]tensor.Tensor
	var read []tensor.Tensor
	if read, o.extents, o.err = appendTensors(room[:0], o.extents, name, given, 1); o.err != nil {
		return tensor.Tensor{}
	}
	return read[0]
}

func eachBags(count C.size_t, first *C.gw_bags, run func(bags *rows.Bags, ofRows, ofWeights tensor.Tensor) error) error {
	list, err := arrayOf("bags", first, count)
	if err != nil {
		return err
	}
	var tensors optionalTensors
	for i := range int(count) {
		given := list.at(i)
		bags := rows.Bags{
			Mode: rows.Mode(given.mode), Numbers: tensors.read("numbers", given.numbers), Offsets: tensors.read("offsets", given.offsets),
			Weights: tensors.read("weights", given.weights), Rows: tensors.read("rows", given.rows), Pooled: tensors.read("pooled", given.pooled),
		}
		ofRows, ofWeights := tensors.read("rows_gradient", given.rows_gradient), tensors.read("weights_gradient", given.weights_gradient)
		if err = tensors.err; err == nil {
			err = run(&bags, ofRows, ofWeights)
		}
		if err != nil {
			return fmt.Errorf("bags[%d]: %w", i, err)
		}
	}
	return nil
}

//export go_pool_bags
func go_pool_bags(message *C.char, count C.size_t, first *C.gw_bags) C.gw_status {
	return guard(message, func() error {
		return eachBags(count, first, func(bags *rows.Bags, _, _ tensor.Tensor) error { return bags.Pool() })
	})
}

//export go_scatter_bags
func go_scatter_bags(message *C.char, count C.size_t, first *C.gw_bags) C.gw_status {
	return guard(message, func() error { return eachBags(count, first, (*rows.Bags).Scatter) })
}

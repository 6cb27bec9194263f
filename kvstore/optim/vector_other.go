package optim

func vectorSets() []*kernelSet { return nil }

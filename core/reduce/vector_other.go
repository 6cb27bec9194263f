package reduce

func vectorSets() []*kernelSet { return nil }

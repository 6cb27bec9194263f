package optim

var neon = &assembly{4, sgdNEON, momentumNEON, adamNEON, amsgradNEON, adagradNEON, mxnetAdagradNEON}

// vectorSets asks the CPU nothing, since Go needs NEON of every arm64.
func vectorSets() []*kernelSet { return []*kernelSet{neon.set("neon")} }

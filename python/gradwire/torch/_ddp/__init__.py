"""Communication hooks for torch's DistributedDataParallel, and a measurement of what they gain.

A hook exchanges through a gradwire group of its own, so the model's process group may have any backend.
"""

"""Horovod's and BytePS's API, with their signatures. Optimizers stay on the workers.

Named calls match by name, so ranks may make them in any order. What gradwire lacks is an error that names what to use.
"""

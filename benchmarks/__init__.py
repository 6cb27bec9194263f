"""gradwire beside its peers. Run `make bench`, or `python -m benchmarks` from the repository's root."""

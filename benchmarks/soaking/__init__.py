"""The parts of `benchmarks/soak.py`. docs/soak.md has the method."""

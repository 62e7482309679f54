"""Speed and memory, as ratios to peers. Run them with `python -m benchmarks`."""

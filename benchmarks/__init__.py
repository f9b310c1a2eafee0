"""Speed, memory and accuracy beside the peers. Run `python -m benchmarks` from a checkout."""

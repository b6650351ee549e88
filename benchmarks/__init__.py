"""Speed, memory and statistical benchmarks. Run them from the checkout with `python -m`."""

"""The benchmark. bench/README.md describes its method; `scripts/bench --help` its options."""

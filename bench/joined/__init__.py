"""A joined cluster on one machine, for the benchmarks, the chaos run and the tests."""

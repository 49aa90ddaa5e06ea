"""Local servers, which the benchmarks and the cluster tests share."""

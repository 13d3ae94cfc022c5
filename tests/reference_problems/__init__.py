"""Problems with known solutions and independent oracles, shared by the tests and the benchmarks."""

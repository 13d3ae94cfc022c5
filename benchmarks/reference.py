"""Re-exports the modules of tests/reference_problems for the benchmarks."""

import sys
from pathlib import Path

# Appended, so that benchmarks/problems.py takes precedence over tests/problems.py.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from reference_problems import generators, mgh, modes, oracles, outcomes

__all__ = ["generators", "mgh", "modes", "oracles", "outcomes"]

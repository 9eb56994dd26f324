"""The test suite. These variables are set before any library that reads them is imported."""

import os
import sys

import pytest

pytest.register_assert_rewrite("tests.manual.expectations")

# Each pytest-xdist worker has one core. Tests of parallel work set `workers`, or use the fixture `two_cores`.
os.environ |= {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
os.environ |= {"OPENCV_FOR_THREADS_NUM": "1", "LOKY_MAX_CPU_COUNT": "1"}
# Otherwise every worker process compiles sotlab's modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

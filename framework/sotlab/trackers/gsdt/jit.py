"""The array type and the Numba options of all GSDT kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sotlab.utils.jit import jit_compile

type Float32Array = NDArray[np.float32]

# Reordered sums and unchecked division let the loops vectorise.
# Without inlining, freshly compiled code sums in another order than the same code from the cache.
jit = jit_compile(fastmath=True, forceinline=True, error_model="numpy")


@jit
def dot(first: NDArray[np.floating], second: NDArray[np.floating]) -> Any:
    """Return the dot product in the precision of `first`; faster than BLAS for short vectors."""
    total = first.dtype.type(0)
    for i in range(len(first)):
        total += first[i] * second[i]
    return total

"""Score tables with generated names."""

import numpy as np

from sotlab import ScoreTable


def make_table(values, **options):
    names = ([f"{kind}{i}" for i in range(count)] for kind, count in zip("ts", np.shape(values), strict=True))
    return ScoreTable(*names, values, **options)

import itertools

import numpy as np
from hypothesis import strategies as st


@st.composite
def segments(draw, rows, dtype, count=6):
    """Segments that write no row twice, and are otherwise as bad as `dtype` allows."""
    info = np.iinfo(dtype)
    extremes = [info.min, info.min + 1, -1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, info.max]
    wild = st.sampled_from([x for x in extremes if info.min <= x <= info.max])
    edge = st.integers(0, min(rows[1] + 2, info.max))
    cuts = sorted(draw(st.lists(edge, min_size=count + 1, max_size=count + 1)))
    packed = draw(st.booleans())
    table = []
    for at, limit in itertools.pairwise(cuts):
        n = limit - at if packed else draw(st.integers(0, limit - at))
        read = draw(st.integers(0, min(rows[0] + 1, info.max)))
        fault = draw(st.sampled_from([None] * 6 + ["n", "read", "at"]))
        if fault == "read":
            read = draw(wild)
        elif fault == "at" and not 0 <= (far := draw(wild)) < rows[1]:
            at, n = far, draw(wild)
        elif fault == "n" and ((huge := draw(wild)) < 0 or len(table) == count - 1):
            n = huge
        table.append((n, read, at))
    if draw(st.booleans()):
        table = draw(st.permutations(table))
    return [np.array(column, dtype) for column in zip(*table, strict=True)]

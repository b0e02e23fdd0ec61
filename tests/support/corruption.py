"""A Hypothesis strategy that corrupts the contents of a file."""

from hypothesis import strategies as st


@st.composite
def corrupted_bytes(draw, contents):
    """`contents` truncated, with a range repeated, or with up to three bytes overwritten."""
    start, end = sorted(draw(st.integers(0, len(contents))) for _ in range(2))
    noise = draw(st.binary(min_size=1, max_size=3))
    overwritten = contents[:start] + noise + contents[start + len(noise) :]
    return draw(st.sampled_from([overwritten, contents[:end], contents[:end] + contents[start:]]))

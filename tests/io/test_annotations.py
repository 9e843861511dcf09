from hypothesis import given
from hypothesis import strategies as st

from endosynth.io.annotations import decode_run_lengths


def encode_run_lengths(runs):
    """A port of `rleToString` in the COCO API."""
    text = ""
    for index, run in enumerate(runs):
        value = run - runs[index - 2] if index > 2 else run
        has_more = True
        while has_more:
            code = value & 31
            value >>= 5
            has_more = value != (-1 if code & 16 else 0)
            if has_more:
                code |= 32
            text += chr(48 + code)
    return text


@given(st.lists(st.integers(0, 100_000), max_size=20))
def test_decode_run_lengths_inverts_coco_compression(runs):
    assert decode_run_lengths(encode_run_lengths(runs)) == runs

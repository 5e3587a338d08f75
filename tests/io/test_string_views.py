import polars as pl
import pytest

from slaterank.io.string_views import batch_of

ROWS = 5_000
FRAME = pl.DataFrame(
    {
        "short": [str(at) for at in range(ROWS)],
        "long": [None if at % 7 == 0 else f"{at:040}" for at in range(ROWS)],
        "lists": [[f"{at:040}", "a"] for at in range(ROWS)],
    }
)


@pytest.mark.parametrize("rows", [FRAME.slice(500, 10), FRAME[[3, 70, 4_000]]], ids=["a slice", "gathered"])
def test_a_batch_of_a_few_rows_stores_only_their_strings(rows):
    batch = batch_of(rows)
    assert pl.DataFrame(batch).equals(rows)
    assert batch.serialize().size < batch_of(FRAME).serialize().size / 100

import pandas as pd
import pyarrow.parquet as pq

import shardwire


def test_a_pandas_frame_has_its_index_as_a_column_and_categories_as_values(tmp_path):
    frame = pd.DataFrame(
        {
            "kind": pd.Categorical(["cat", None, "dog"]),
            "count": pd.array([1, None, 3], "Int64"),
            "at": pd.to_datetime([1, 2, 3], unit="ns", utc=True),
            "month": pd.period_range("2024-01", periods=3, freq="M"),
        },
        index=pd.Index(["x", "y", "z"], name="key"),
    )
    frame.to_parquet(path := tmp_path / "frame.parquet", row_group_size=2)
    source = shardwire.open(path)
    assert source.schema.names == ["kind", "count", "at", "month", "key"]
    assert (source[2]["kind"], source[2]["key"], source[2]["at"].nanosecond) == ("dog", "z", 3)
    rows = pq.read_table(path).to_pylist()[::-1]
    assert source.get_batch([2, 1, 0]) == source.get_table([2, 1, 0]).to_pylist() == rows

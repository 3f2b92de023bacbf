"""A stream of DataFrames as one CSV or Parquet file."""

import numpy as np
import pandas as pd
import pytest

import slabwise as sw
from slabwise.engine.workspace import Workspace
from slabwise.readers.exports.tables import write_frames

TABLE = pd.DataFrame(
    {
        "id": pd.Series([None, "007", 'a,"b"\nc', "Zoë"], dtype=object),
        "n": [1, 2, 3, 2**60],
        "score": [0.1, np.nan, -1e-300, 3.0],
    }
)


def write(path, table=TABLE, **options):
    with Workspace(10**8, 1) as workspace:
        return write_frames([table[:1], table[1:1], table[1:]], path, workspace, **options)


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.csv.gz", "a=1/t[1]'.parquet"])
def test_the_file_holds_every_row_and_replaces_only_its_own_kind(name, tmp_path):
    path = write(tmp_path / name)
    if name.endswith("parquet"):
        with path.open("rb") as file:
            table = pd.read_parquet(file)
    else:
        table = pd.read_csv(path, sep="\t" if "tsv" in name else ",", dtype={"id": str})
    pd.testing.assert_frame_equal(table.fillna({"id": ""}), TABLE.fillna({"id": ""}), False)
    assert list(path.parent.iterdir()) == [path]
    with pytest.raises(sw.InputError, match="already exists"):
        write(path)
    write(path, TABLE[["score"]], overwrite=True, mark="score")
    TABLE.to_parquet(path) if name.endswith("parquet") else TABLE[["id"]].to_csv(path)
    with pytest.raises(sw.InputError, match="never overwritten"):
        write(path, overwrite=True)


def test_text_is_no_formula(tmp_path):
    path = write(tmp_path / "t.csv", pd.DataFrame({"=a": ["@b", "-1", "+c"]}))
    assert pd.read_csv(path).to_dict("list") == {"'=a": ["'@b", "-1", "'+c"]}

"""Reading a text as a table."""

import pytest

from tallybayes_worker.tables.reader import open_table
from tallybayes_worker.tables.records import ReadOptions, Wanted


@pytest.fixture
def read(tmp_path):
    def rows(text, wanted=("y",), numeric=None, **options):
        (path := tmp_path / "table").write_text(text)
        wanted = Wanted(wanted, numeric)
        with open_table(str(path), ReadOptions(**options), wanted, lambda _: None) as table:
            return [record.row for record in table]

    return rows

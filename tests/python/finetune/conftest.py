import json

import pyarrow.parquet
import pytest

from tidemill._finetune.data.columns import Columns, Reading
from tidemill._finetune.data.corpus import load_corpus
from tidemill._finetune.data.encode import Encoder
from tidemill._finetune.data.sources import find_shards


@pytest.fixture
def load(tmp_path):
    """Writes rows, or a text, to a file of that name, and tokenises it."""

    def load(rows, tokenizer, *, name="data.jsonl", seq_len=2000, columns=None, **options):
        path = tmp_path / name
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        encoder = Encoder(tokenizer, seq_len=seq_len, **options)
        reading = Reading(columns=Columns(**columns or {}))
        return load_corpus([find_shards(path)], reading, encoder, tmp_path / "cache")

    return load

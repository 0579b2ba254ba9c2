"""Reads a tenth of a million rows and a million from each kind of file, to show how time and memory grow."""

import resource
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import alone, describe_machine


def write(path, count):
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    prompts = [f"Ana has {n} apples, and gives {n % 97} of them to Ben. How many are left?" for n in range(count)]
    table = pa.table({"prompt": prompts, "answer": [f"{n:07d}" for n in range(count)]})
    if path.endswith(".jsonl"):
        Path(path).write_text("".join(f'{{"prompt": "{p}", "answer": "{n:07d}"}}\n' for n, p in enumerate(prompts)))
    else:
        (pa.csv.write_csv if path.endswith(".csv") else pa.parquet.write_table)(table, path)


def read(path, count):
    from common.config import DataConfig
    from common.data.examples import read_examples

    config, started = DataConfig(train=path), time.perf_counter()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    rows = read_examples(config.train, config)
    assert len(rows) == count and rows[7].columns == {"answer": "0000007"}
    return time.perf_counter() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


if __name__ == "__main__":
    describe_machine("pyarrow")
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("jsonl", "csv", "parquet"):
            for count in (10**5, 10**6):
                alone(write, path := f"{folder}/rows.{kind}", count)
                seconds, memory = alone(read, path, count)
                size = Path(path).stat().st_size / 1e6
                print(f"{kind}, {count:,} rows in {size:.0f} MB: {seconds:.1f} s, {memory:.0f} MB", flush=True)

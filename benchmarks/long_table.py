"""The memory of a bootstrap on 2 and on 20 million simulated rows of 8 columns.

python -m benchmarks.long_table
"""

import tempfile
from pathlib import Path

import polars as pl

from .scaling import apart, simulated, train
from .tables import print_markdown


def main() -> None:
    rows = []
    for millions in (2, 20):
        with tempfile.TemporaryDirectory() as folder:
            parts = [Path(folder, f"part-{seed}") for seed in range(millions)]
            for seed, part in enumerate(parts):
                simulated(1_000_000, 8, seed=seed).write_parquet(part)
            table = Path(folder, "table.parquet")
            pl.scan_parquet(parts).sink_parquet(table)
            rows.append([f"{millions} million", *(f"{figure:,.0f}" for figure in apart(train, table, False))])
    print_markdown(["rows", "seconds", "peak MB"], rows)


if __name__ == "__main__":
    main()

"""The CPU of `deepgbm bootstrap` on 3,000 rows, beside that of other installations, such as an earlier release's.

python -m benchmarks.small_bootstrap flights.parquet [FOLDER_WITH_ANOTHER_DEEPGBM ...]
"""

import argparse
import io
import resource
import statistics
import subprocess
import tempfile
from pathlib import Path

import polars as pl

from deepgbm.model.losses import loss_for
from deepgbm.model.scores import mean_loss
from scripts.harness import DEEPGBM, clean_environment

from .tables import print_markdown

_ROWS = 3000
_RUNS = 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path, help="a Parquet table with a 0/1 column `label`")
    parser.add_argument("others", nargs="*")
    options = parser.parse_args()
    table = pl.read_parquet(options.table)
    seconds = {installation: [] for installation in ("", *options.others)}
    losses = {}
    with tempfile.TemporaryDirectory() as folder:
        table[:_ROWS].write_csv(Path(folder, "first.csv"))
        later = table[_ROWS : 3 * _ROWS]
        later.write_csv(Path(folder, "later.csv"))
        for run in range(_RUNS):
            for number, path in enumerate(seconds):
                env = clean_environment({"PYTHONPATH": path, "NUMBA_CACHE_DIR": f"{folder}/compiled"})

                def deepgbm(*arguments: str, env: dict[str, str] = env) -> bytes:
                    return subprocess.run(
                        [*DEEPGBM, *arguments], cwd=folder, env=env, check=True, capture_output=True
                    ).stdout

                before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                model = f"model-{number}-{run}"
                deepgbm("bootstrap", "first.csv", "--label", "label", "--out", model)
                seconds[path].append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
                if run == _RUNS - 1:
                    predicted = pl.read_csv(io.BytesIO(deepgbm("predict", model, "later.csv"))).to_numpy()
                    losses[path] = mean_loss(loss_for("binary"), predicted, later["label"].to_numpy())
    rows = (
        [path or "this one", f"{by_run[0]:.1f}", f"{statistics.median(by_run[1:]):.1f}", f"{losses[path]:.4f}"]
        for path, by_run in seconds.items()
    )
    print_markdown(["", "CPU seconds, with compiling", "later", "log loss on the next rows"], rows)


if __name__ == "__main__":
    main()

"""What keeps torch and LightGBM from crashing on macOS, as far as another system can show it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.harness import clean_environment

ROOT = Path(__file__).parents[2]
IMPORT_AS_ON = """
import sys, types

def import_as_on(platform):
    # Only our file sees the other platform. The libraries must go on loading this one's binaries.
    from deepgbm.learner import training

    def import_module(name, *arguments):
        if name == "sys":
            return types.SimpleNamespace(platform=platform, modules=sys.modules)
        return __import__(name, *arguments)

    source = open(training.__path__[0] + "/lightgbm_import.py").read()
    exec(source, {"__package__": training.__name__, "__builtins__": vars(__builtins__) | {"__import__": import_module}})
"""
# OpenMP keeps its workers, so those that the work has started are still there to count.
COUNT_WORKERS = """
import json, os, lightgbm, numpy, torch

def started_by(work):
    before = len(os.listdir("/proc/self/task"))
    work()
    return len(os.listdir("/proc/self/task")) - before

rows = numpy.random.default_rng(0).random((3000, 8))
by_torch = started_by(lambda: torch.ones(2**20).exp())
parameters = {"num_threads": 6, "verbosity": -1}
by_lightgbm = started_by(lambda: lightgbm.train(parameters, lightgbm.Dataset(rows, rows[:, 0]), 1))
print(json.dumps([by_torch, by_lightgbm]))
"""


def python(*lines):
    variables = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "MKL_DYNAMIC": "false"}
    command = [sys.executable, "-c", "\n".join([IMPORT_AS_ON, *lines])]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment(variables), timeout=300)


def workers(platform, imported_before):
    result = python(f"import {imported_before}", f"import_as_on({platform!r})", COUNT_WORKERS)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
@pytest.mark.parametrize("imported_before", ["os", "torch", "lightgbm"])
def test_on_macos_neither_library_starts_a_thread_whatever_was_imported_before(imported_before):
    assert workers("darwin", imported_before) == [0, 0]


@pytest.mark.integration
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_on_linux_both_keep_their_threads():
    assert all(workers("linux", "torch"))


@pytest.mark.parametrize(
    ("platform", "complaint", "advice"),
    [
        ("darwin", "dlopen(lib_lightgbm.dylib): Library not loaded: @rpath/libomp.dylib", "brew install libomp"),
        ("linux", "libgomp.so.1: cannot open shared object file", "libgomp1"),
    ],
)
def test_a_missing_openmp_is_named_with_the_way_to_install_it(tmp_path, platform, complaint, advice):
    (tmp_path / "lightgbm.py").write_text(f"raise OSError({complaint!r})")
    result = python(f"sys.path.insert(0, {str(tmp_path)!r})", f"import_as_on({platform!r})")
    assert re.search(f"DeepGBMError: LightGBM needs the OpenMP library.*{advice}", result.stderr)


def test_no_other_file_imports_lightgbm():
    layers = "model", "store", "learner", "bootstrap", "online", "stream", "cli"
    paths = [path for layer in layers for path in (ROOT / layer).rglob("*.py")]
    importers = [path.name for path in paths if re.search(r"^ *(import|from) lightgbm\b", path.read_text(), re.M)]
    assert importers == ["lightgbm_import.py"]

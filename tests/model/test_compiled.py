"""numba's cache is a convenience."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from deepgbm import model
from scripts.harness import clean_environment

PROGRAM = """
import resource
from deepgbm.model.compiled import compiled

@compiled()
def double(number):
    return 2 * number

resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
print(double(21))
"""


@pytest.mark.parametrize("fault", ["no folder", "no room"])
@pytest.mark.integration
def test_code_is_compiled_where_no_cache_can_be_written(tmp_path, fault):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    if fault == "no folder":
        (tmp_path / "__pycache__").touch()  # rights would not stop root
    env = clean_environment(dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(program)))
    result = subprocess.run([sys.executable, program], capture_output=True, text=True, env=env, timeout=120)
    assert result.stdout == "42\n" and "NUMBA_CACHE_DIR" in result.stderr, result.stderr


CALLER = """
from ..model.compiled import compiled
from ..model.callee import number

@compiled()
def call():
    return number()

print(call(), "cached" if call.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the model's code, and a loop that calls into it."""
    package = tmp_path / "deepgbm"
    shutil.copytree(Path(model.__file__).parent, package / "model", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "learner").mkdir()
    (package / "learner" / "caller.py").write_text(CALLER)
    (package / "learner" / "__init__.py").touch()
    (package / "__init__.py").touch()
    return package


def write_callee(package, number):
    source = f"from .compiled import compiled\n@compiled()\ndef number():\n    return {number}"
    (package / "model" / "callee.py").write_text(source)


def run_caller(package, cache):
    env = clean_environment({"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": "1"})
    command = sys.executable, "-m", "deepgbm.learner.caller"
    return subprocess.check_output(command, cwd=package.parent, env=env, text=True, timeout=120).strip()


@pytest.mark.integration
def test_a_lasting_cache_follows_the_source_that_a_loop_calls(package, tmp_path):
    cache = tmp_path / "cache"
    for number in (1, 2):
        write_callee(package, number)
        assert [run_caller(package, cache) for _ in range(2)] == [f"{number} compiled", f"{number} cached"]
    assert len(list(cache.rglob("*.nbi"))) == 2  # the first release's files are gone


@pytest.mark.integration
def test_precompiled_code_serves_an_empty_cache_until_the_source_changes(package, tmp_path):
    write_callee(package, 1)
    assert run_caller(package, package / "model" / "precompiled") == "1 compiled"
    assert run_caller(package, tmp_path / "empty") == "1 cached"
    write_callee(package, 2)
    assert run_caller(package, tmp_path / "empty") == "2 compiled"

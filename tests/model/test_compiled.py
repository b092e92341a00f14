"""numba's cache is a convenience."""

import subprocess
import sys

import pytest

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

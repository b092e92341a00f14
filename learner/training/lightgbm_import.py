"""Imports LightGBM so that it can share a process with torch. Every other file takes it from here.

On macOS torch's wheel brings its own OpenMP library, and LightGBM's loads Homebrew's. The two copies then share some
functions but not their tables of threads, and a worker thread crashes the process. No order of imports avoids that, so
there both keep to one thread, which starts no worker. See pytorch/pytorch#191933 and lightgbm-org/LightGBM#6595.
"""

import os
import sys

from ...model.errors import DeepGBMError

__all__ = ["lightgbm"]

if sys.platform == "darwin":
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")  # a torch that is imported later reads both
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")  # else the second copy aborts when it finds the first
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)

try:
    import lightgbm
except OSError as error:
    if "libomp" not in str(error) and "libgomp" not in str(error):
        raise
    command = "brew install libomp" if sys.platform == "darwin" else "apt-get install libgomp1, or your system's like"
    raise DeepGBMError(f"LightGBM needs the OpenMP library, which is missing: {command}") from error

if sys.platform == "darwin":
    # Unlike `num_threads`, this limit holds for every call. LightGBM has it only in its C API.
    lightgbm.basic._LIB.LGBM_SetMaxThreads(1)

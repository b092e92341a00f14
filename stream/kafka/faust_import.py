"""Imports Faust with its variables hidden. They are other programs', and one that it cannot parse would stop it."""

import importlib
import os

_hidden = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("FAUST_", "F_"))}
try:
    importlib.import_module("faust.types._env")
finally:
    os.environ.update(_hidden)

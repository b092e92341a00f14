"""What a program can rely on: names, arguments, flags and settings. It prints them, to pin a release.

python tests/release/surface.py > tests/release/COMMIT.json
"""

import dataclasses
import importlib
import inspect
import json

from deepgbm.cli.main import deepgbm


def arguments(function):
    """Each argument's name, kind and default, in order."""
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def python_names():
    found = {}
    for package in ("model", "bootstrap", "online", "stream"):
        module = importlib.import_module(f"deepgbm.{package}")
        for name in module.__all__:
            value, path = getattr(module, name), f"deepgbm.{package}.{name}"
            found[path] = [] if isinstance(value, type) and issubclass(value, Exception) else arguments(value)
            for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
                found[f"{path}.{field.name}"] = []
            for method, function in inspect.getmembers(value, inspect.isfunction):
                if not method.startswith("_") or method in ("__enter__", "__exit__", "__iter__"):
                    found[f"{path}.{method}"] = arguments(function)
    return found


def commands():
    """Each command's positional arguments, and each of its flags with the variable that also sets it."""
    return {
        name: {
            "arguments": [p.name for p in command.params if p.param_type_name == "argument"],
            "flags": {
                flag: p.envvar
                for p in command.params
                if p.param_type_name == "option"
                for flag in (*p.opts, *p.secondary_opts)
            },
        }
        for name, command in deepgbm.commands.items()
    }


if __name__ == "__main__":
    print(json.dumps({"python": python_names(), "commands": commands()}, indent=1))

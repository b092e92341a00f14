"""Installs the checkout into .venv with uv, and shows that it is at work.

python3 scripts/install.py [EXTRA ...]

torch is its CPU build, which is 4 GB smaller, if this machine can get it. GPU=1 asks for the usual one.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = ROOT / ".venv" / "bin"
_LONGEST_SILENCE = 5


def run(step: str, *command: object, quiet: bool = False, **variables: str) -> bool:
    print(step, flush=True)
    started = time.monotonic()
    errors = subprocess.DEVNULL if quiet else None
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=os.environ | variables, stderr=errors) as process:
        while True:
            try:
                return process.wait(_LONGEST_SILENCE) == 0
            except subprocess.TimeoutExpired:
                print(f"{step}: {time.monotonic() - started:.0f} s so far", flush=True)


def install(extras: list[str]) -> bool:
    if not ((BIN / "pip").exists() or run("Making .venv", sys.executable, "-m", "venv", ROOT / ".venv")):
        return False
    if not run("Getting the installer uv", BIN / "pip", "install", "--quiet", "--constraint", "constraints.txt", "uv"):
        return False
    uv = BIN / "uv", "pip", "install", "--system-certs", "--python", BIN / "python", "--constraint", "constraints.txt"
    project = "--editable", f".[{','.join(extras)}]" if extras else "."
    if not os.environ.get("GPU"):
        cpu = (*uv, "--torch-backend", "cpu")
        hurry = {"UV_HTTP_RETRIES": "0", "UV_HTTP_TIMEOUT": "10"}
        # Without --reinstall, a torch that is already here would pass for the index.
        probe = "--dry-run", "--reinstall", "--no-deps", "torch"
        if run("Looking for torch's CPU build", *cpu, *probe, quiet=True, **hurry):
            return run("Installing", *cpu, *project)
        print("It is out of reach, so torch comes with its GPU libraries.")
    return run("Installing", *uv, *project)


if __name__ == "__main__":
    sys.exit(not install(sys.argv[1:]))

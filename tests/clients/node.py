"""Runs the JavaScript tests of this folder."""

import functools
import os
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def run(*command, folder=HERE, **variables):
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def install(folder):
    run("npm", "ci", "--no-audit", "--no-fund", folder=folder)


def run_tests(file, **variables):
    install(HERE)
    report = run("node", "--test-reporter=tap", "--test-force-exit", file, **variables)
    assert re.search(r"^# pass [1-9]", report, re.MULTILINE), report

import os
import shutil
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).parents[2]


def wait_for(condition, seconds=60):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return value


def need_programs(*names):
    """Skips a test that needs a missing program. CI installs them all, so there it fails."""
    if missing := [name for name in names if not shutil.which(name)]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


def fetch(url, data=None, **headers):
    """The status and the text, or None while nothing listens."""
    request = urllib.request.Request(
        url, data, {k.replace("_", "-"): v for k, v in headers.items()}
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()
    except OSError:
        return None


def need_node_packages(folder):
    need_programs("node")
    if not (folder / "node_modules").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs npm install in {folder}")

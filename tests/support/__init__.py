import os
import shutil
import time

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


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

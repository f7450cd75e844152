"""Runs the manual's snippets as they are written, against a Redis of the test's own."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from support import REAL_MODEL, ROOT, fetch, need_programs, wait_for
from support.servers import RedisServer, free_port
from support.workers import Fleet

# These need what a test cannot supply, or are the tests.
ELSEWHERE = ("make ", "python ops/", "inferq verify", "inferq adapter")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    found = re.findall(r"^```(sh|python)\n(.*?)^```$", page.read_text(), re.M | re.S)
    return [(language, code) for language, code in found if not code.startswith(ELSEWHERE)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    with RedisServer(folder) as server, Fleet(server.url, "default", REAL_MODEL, folder) as fleet:
        fleet.start_jobs()
        fleet.start(scripted=False)
        yield fleet


@pytest.mark.parametrize(
    "page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name
)
def test_a_page_s_snippets_run(page, served, tmp_path):
    need_programs("redis-cli", "curl")
    port = free_port()
    environment = os.environ | {"INFERQ_REDIS": served.url, "INFERQ_PORT": str(port)}
    local = {
        "redis://localhost:6379": served.url,
        "Client()": f"Client({served.url!r})",
        "Client(queue": f"Client({served.url!r}, queue",
        "redis-cli ": f"redis-cli -e -u {served.url} ",
        "localhost:8000": f"127.0.0.1:{port}",
        ". .venv/bin/activate\n": "",
        "SmolLM2-360M": "SmolLM2-135M",
    }
    with ExitStack() as cleanup:
        for language, written in snippets(page):
            code = written
            for usual, here in local.items():
                code = code.replace(usual, here)
            program = [sys.executable, "-c"] if language == "python" else ["bash", "-e", "-c"]
            # A group of its own, so that what it leaves running can be ended.
            run = subprocess.Popen([*program, code], cwd=tmp_path, env=environment, process_group=0)
            cleanup.callback(_end_group, run.pid)
            assert run.wait(300) == 0, written
            if "inferq gateway" in code:
                wait_for(lambda: fetch(f"http://127.0.0.1:{port}/livez"))


def _end_group(group):
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGTERM)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]

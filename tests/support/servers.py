"""Real Redis servers, on loopback."""

import os
import socket
import subprocess

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from inferq_worker.demo.server import find_server
from support import wait_for

PROGRAM = os.environ.get("TEST_REDIS_SERVER")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    def __init__(self, folder, *settings, sentinel=False):
        folder.mkdir(exist_ok=True)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = folder
        lines = ["bind 127.0.0.1", f"port {self.port}", f"dir {folder}", "logfile log"]
        lines += [] if sentinel else ['save ""']
        config = folder / "redis.conf"
        config.write_text("\n".join([*lines, *settings]))
        self._command = [PROGRAM or find_server(), config, *(["--sentinel"] if sentinel else [])]

    def connect(self, **options):
        return redis.Redis("127.0.0.1", self.port, retry=Retry(NoBackoff(), 0), **options)

    def call(self, *command):
        with self.connect() as connection:
            return connection.execute_command(*command)

    def start(self):
        self.process = subprocess.Popen(self._command)
        wait_for(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.call("PING")
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

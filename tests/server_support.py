"""A real server on loopback, started as a user starts it."""

import os
import signal
import subprocess
import tempfile

import httpx
from support import COMMAND

TOKEN = "a-token-that-only-tests-use"


class Server:
    """`http` calls it as its admin. It keeps its port, so that it can be killed and restarted."""

    def __init__(self, home, *arguments, token=TOKEN):
        self.home = home
        self.port = 0
        self._arguments = arguments
        self._token = token
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.start()
        bearer = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=self.url, headers=bearer, timeout=60)

    def start(self):
        environment = {**os.environ, "UNDETERRED_HOME": str(self.home)}
        environment["UNDETERRED_TOKEN"] = self._token or ""
        self.process = subprocess.Popen(
            [*COMMAND, "serve", "--port", str(self.port), *self._arguments],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
        )
        self.said = []
        while not self.said or not self.said[-1].startswith("http"):
            self.said.append(self.process.stdout.readline().rstrip("\n"))
            assert self.said[-1], self.errors()
        self.link = self.said[-1]
        self.token = self.link.partition("token=")[2]
        self.port = self.port or self._listening_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.wait()
        self.process.stdout.close()

    def errors(self):
        self._errors.seek(0)
        return self._errors.read()

    def get(self, path, **query):
        response = self.http.get(f"/api/v1/{path}", params=query)
        assert response.is_success, response.text
        return response.json()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stop()
        errors = self.errors()
        self._errors.close()
        assert "Traceback" not in errors, errors

    def _listening_port(self):
        import psutil

        connections = psutil.Process(self.process.pid).net_connections("tcp")
        (listener,) = (each for each in connections if each.status == psutil.CONN_LISTEN)
        return listener.laddr.port

"""The two servers: how each is filled and started, and the requests that its own page makes."""

import abc
import contextlib
import secrets
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.support import peers
from benchmarks.support.workspace import Workspace, workspace

HOST = "127.0.0.1"
PAGE_SIZE = 50
_PATIENCE_SECONDS = 600
_IDLE_CORES = 0.1

Point = tuple[int, float]  # Step and value.


class Server(abc.ABC):
    name: str
    port: int  # The namespace is new, so every port is free.
    chart_points: int  # As many as its page asks for.

    def __init__(self, space: Workspace, python: Path, api: str) -> None:
        self.space, self.python = space, python
        self.url = f"http://{HOST}:{self.port}"
        self.tracker = f"benchmarks.tracking.trackers.with_{self.name.lower()}"
        self.client_variables = {"no_proxy": HOST}
        self._http = httpx.Client(
            base_url=self.url + api,
            timeout=_PATIENCE_SECONDS,
            trust_env=False,
            # On a kept connection, a server that leaves Nagle's algorithm on can lose 40 ms.
            limits=httpx.Limits(max_keepalive_connections=0),
            event_hooks={"response": [httpx.Response.raise_for_status]},
        )

    def fill(self, trials: int, points: int) -> subprocess.Popen[bytes]:
        module = f"benchmarks.serving.fill_{self.name.lower()}"
        return self.space.run_module(module, trials, points, python=self.python)

    def start(self, *command: str) -> None:
        address = ("--host", HOST, "--port", self.port)
        self._process = self.space.run_module(*command, *address, python=self.python)

    def wait_until_ready(self) -> None:
        """Until it answers, its helpers have started, and its workers have each been asked."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (self._is_idle() and self._answers()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise self.space.failure(self._process)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.ids, ["none"] * 24))

    def close(self) -> None:
        self._http.close()

    @abc.abstractmethod
    def ids(self, part: str) -> dict[str, str]:
        """Of the runs whose names contain this, by name."""

    @abc.abstractmethod
    def ask_for_curves(self, ids: Sequence[str], metric: str, points: int) -> httpx.Response: ...

    @abc.abstractmethod
    def curves_in(self, answer: httpx.Response) -> dict[str, list[Point]]:
        """By the run's id."""

    @abc.abstractmethod
    def ask_for_table(self) -> httpx.Response:
        """The first page, with the lowest validation loss first."""

    @abc.abstractmethod
    def names_in(self, table: httpx.Response) -> list[str]: ...

    def _answers(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            self.ids("none")
            return True
        return False

    def _is_idle(self) -> bool:
        before = self.cpu_seconds()
        time.sleep(1)
        return abs(self.cpu_seconds() - before) < _IDLE_CORES

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:2])
        return total

    def _processes(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        main = psutil.Process(self._process.pid)
        return [main, *main.children(recursive=True)]


class Undeterred(Server):
    name, port, chart_points = "Undeterred", 8080, 2000

    def __init__(self, space: Workspace) -> None:
        super().__init__(space, Path(sys.executable), "/api/v1")
        token = space.variables["UNDETERRED_TOKEN"] = secrets.token_hex()
        self._http.headers["Authorization"] = f"Bearer {token}"
        self.client_variables |= {"UNDETERRED_URL": self.url, "UNDETERRED_TOKEN": token}

    def start(self) -> None:
        super().start("undeterred", "serve")

    def ids(self, part: str) -> dict[str, str]:
        query = {"filter": f"name contains '{part}'", "columns": " ", "limit": 1000}
        trials = self._http.get("/trials", params=query).json()["trials"]
        return {trial["name"]: str(trial["id"]) for trial in trials}

    def ask_for_curves(self, ids: Sequence[str], metric: str, points: int) -> httpx.Response:
        query = {"trial": ids, "group": "training", "name": metric, "axis": "step"}
        return self._http.get("/curves", params={**query, "points": points})

    def curves_in(self, answer: httpx.Response) -> dict[str, list[Point]]:
        return {
            str(curve["trial_id"]): list(zip(curve["x"], curve["value"], strict=True))
            for curve in answer.json()
        }

    def ask_for_table(self) -> httpx.Response:
        query = {"archived": False, "sort": "validation.loss", "limit": PAGE_SIZE, "offset": 0}
        return self._http.get("/trials", params=query)

    def names_in(self, table: httpx.Response) -> list[str]:
        return [trial["name"] for trial in table.json()["trials"]]


class MLflow(Server):
    name, port, chart_points = "MLflow", 5000, 320

    def __init__(self, space: Workspace) -> None:
        super().__init__(space, peers.MLFLOW.python(), "/ajax-api/2.0/mlflow")
        self.client_variables["MLFLOW_TRACKING_URI"] = self.url

    def start(self) -> None:
        database = f"sqlite:///{self.space.home / 'mlflow.db'}"
        super().start("mlflow", "server", "--backend-store-uri", database)

    def close(self) -> None:
        """Its queue of jobs is in /dev/shm, and it never removes it."""
        queues = set()
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                queues.add(process.environ().get("_MLFLOW_HUEY_STORAGE_PATH"))
        self.space.kill(self._process)
        for folder in queues - {None}:
            shutil.rmtree(folder)
        super().close()

    def ids(self, part: str) -> dict[str, str]:
        found = self._search(filter=f"attributes.run_name LIKE '%{part}%'", max_results=1000)
        runs = found.json().get("runs", [])
        return {run["info"]["run_name"]: run["info"]["run_id"] for run in runs}

    def ask_for_curves(self, ids: Sequence[str], metric: str, points: int) -> httpx.Response:
        query = {"run_ids": ids, "metric_key": metric, "max_results": points}
        return self._http.get("/metrics/get-history-bulk-interval", params=query)

    def curves_in(self, answer: httpx.Response) -> dict[str, list[Point]]:
        curves = defaultdict(list)
        for point in answer.json().get("metrics", []):
            curves[point["run_id"]].append((int(point["step"]), point["value"]))
        return curves

    def ask_for_table(self) -> httpx.Response:
        return self._search(order_by=["metrics.`validation_loss` ASC"], max_results=PAGE_SIZE)

    def names_in(self, table: httpx.Response) -> list[str]:
        return [run["info"]["run_name"] for run in table.json()["runs"]]

    def _search(self, **query: object) -> httpx.Response:
        scope = {"experiment_ids": ["0"], "run_view_type": "ACTIVE_ONLY"}
        return self._http.post("/runs/search", json={**scope, **query})


@contextlib.contextmanager
def running(trials: int, points: int) -> Iterator[tuple[Server, Server]]:
    """Ours and MLflow's, each with this many short trials and a series of this many points."""
    with contextlib.ExitStack() as stack:
        ours, mlflow = (kind(stack.enter_context(workspace())) for kind in (Undeterred, MLflow))
        # MLflow is the quicker to fill, and by far the slower to start.
        fills = {server: server.fill(trials, points) for server in (mlflow, ours)}
        for server, fill in fills.items():
            server.space.wait(fill)
            server.start()
            stack.callback(server.close)
        for server in (ours, mlflow):
            server.wait_until_ready()
        yield ours, mlflow

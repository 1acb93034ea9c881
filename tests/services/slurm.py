"""A real Slurm cluster on loopback: two nodes of two CPUs each, and a third with two GPUs."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from support import wait_until

_NODES = ("one", "two", "three")
_SEARCHED = f"{os.environ['PATH']}:/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")

_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
# Without IPv6, Slurm resolves no address at all where loopback is the only interface.
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny,EnableIPv6
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,sched_interval=1,bf_interval=1
KillWait=5
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
# Slurm only counts GPUs and names them to a job, so any two devices can stand in.
GresTypes=gpu
NodeName=three NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]} CPUs=2 Gres=gpu:toy:2
PartitionName=main Nodes=one,two Default=YES MaxTime=60
PartitionName=gpus Nodes=three
"""
_GPUS = "".join(f"NodeName=three Name=gpu Type=toy File=/dev/{name}\n" for name in ("null", "zero"))


class Cluster:
    def __init__(self, folder):
        self.config = folder / "slurm.conf"

    def run(self, *command):
        """What one of Slurm's commands prints."""
        result = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, timeout=60
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def jobs(self):
        """The ids of those that wait, run or are ending."""
        return self.run("squeue", "--noheader", "--format=%i").split()

    def cancel_all(self):
        if jobs := self.jobs():
            self.run("scancel", *jobs)
            wait_until(lambda: not self.jobs())

    @property
    def environment(self):
        return {"PATH": _SEARCHED, "SLURM_CONF": str(self.config)}


@contextlib.contextmanager
def running_cluster():
    # A socket's path is short, and pytest's folders are not.
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        cluster = Cluster(folder)
        host = socket.gethostname().partition(".")[0]
        cluster.config.write_text(_CONFIG.format(folder=folder, host=host, ports=_free_ports(4)))
        (folder / "gres.conf").write_text(_GPUS)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        output = stack.enter_context((folder / "output").open("w"))

        def start(*command):
            process = psutil.Popen(command, env=cluster.environment, stdout=output, stderr=output)
            stack.callback(process.wait)
            stack.callback(process.kill)

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "log", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_until((folder / "munge").exists)
        start("slurmctld", "-D")
        wait_until(lambda: "Running as primary controller" in (folder / "output").read_text())
        for node in _NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: cluster.run("sinfo", "--noheader", "--format=%t").split() == ["idle"])
        stack.callback(cluster.cancel_all)
        yield cluster


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


@pytest.fixture(scope="session")
def _slurm_daemons():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=_SEARCHED)]:
        pytest.skip(f"Slurm is not installed: there is no {missing[0]}.")
    if os.geteuid() != 0:
        pytest.skip("Only root can run slurmd.")
    pytest.importorskip("submitit")
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def slurm_cluster(_slurm_daemons, monkeypatch):
    """Points Slurm's commands at the cluster, whose queue is empty."""
    cluster = _slurm_daemons
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", str(cluster.config))
    yield cluster
    cluster.cancel_all()

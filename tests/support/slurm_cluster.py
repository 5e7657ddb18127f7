"""A private Slurm cluster for tests: two nodes on loopback with mock GPUs, and all state in a temporary directory."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from running import wait_until

GPU_MODEL = "nvidia_a100-pcie-40gb"
PARTITIONS = {
    "main": "Default=YES",
    "short": "MaxTime=10 MaxMemPerNode=16000 MaxCPUsPerNode=2 MaxNodes=1",
    "accelerated": "MaxTime=4:00:00",
    "debug": "MaxTime=9",
    "urgent": "PriorityTier=2",  # its jobs preempt all others
}


def get_skip_reason():
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "sbatch"))):
        return "Slurm is not installed"
    if "SLURM_CONF" in os.environ or Path("/etc/slurm/slurm.conf").exists():
        return "a real Slurm cluster is configured here"
    if os.geteuid():
        return "Slurm's daemons need root"
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        return "the host name is not on loopback, and Slurm's daemons would listen there"
    return None


def _find_free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _write_config_files(state_directory):
    host, (controller_port, *node_ports) = socket.gethostname().split(".")[0], _find_free_ports(3)
    settings = {
        "ClusterName": "cpift",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": controller_port,
        "SlurmUser": "root",
        "AuthInfo": f"socket={state_directory}/munge.socket",
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "StateSaveLocation": state_directory,
        "SlurmctldPidFile": state_directory / "control.pid",
        "SlurmdPidFile": state_directory / "%n.pid",
        "SlurmdSpoolDir": state_directory / "%n",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "GresTypes": "gpu,tmpspace,lscratch",
        "MailProg": shutil.which("true"),
        "MinJobAge": 3600,
        "ReturnToService": 2,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "CANCEL",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    for name, port in zip("ab", node_ports, strict=True):
        (state_directory / name).mkdir()
        lines.append(
            f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} "
            f"CPUs=8 RealMemory=32000 Gres=gpu:{GPU_MODEL}:2,tmpspace:100G,lscratch:1000"
        )
    lines += [f"PartitionName={name} Nodes=ALL {options}" for name, options in PARTITIONS.items()]
    (state_directory / "slurm.conf").write_text("\n".join(lines) + "\n")
    for number in range(2):
        (state_directory / f"gpu{number}").touch()
    (state_directory / "gres.conf").write_text(
        f"Name=gpu Type={GPU_MODEL} File={state_directory}/gpu[0-1]\n"
        + "Name=tmpspace Count=100G Flags=CountOnly\nName=lscratch Count=1000 Flags=CountOnly\n"
    )
    (state_directory / "munge.key").write_bytes(os.urandom(64))
    (state_directory / "munge.key").chmod(0o600)


@contextmanager
def start_cluster():
    """Start the cluster, and yield the environment that points Slurm's commands to it."""
    with tempfile.TemporaryDirectory(prefix="slurm") as temporary_directory, ExitStack() as stack:
        state_directory = Path(temporary_directory)
        _write_config_files(state_directory)
        environment = os.environ | {"SLURM_CONF": str(state_directory / "slurm.conf")}

        def start_daemon(*command):
            null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            daemon = subprocess.Popen(command, env=environment, **null_streams)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        def query_cluster(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60).stdout.split()

        files = (f"--{kind}-file={state_directory}/munge.{kind}" for kind in ("key", "pid", "seed"))
        start_daemon("munged", "--foreground", "--force", f"--socket={state_directory}/munge.socket", *files)
        wait_until((state_directory / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        for node in "ab":
            start_daemon("slurmd", "-D", "-N", node)
        wait_until(
            lambda: query_cluster("sinfo", "--noheader", "--states=idle", "--partition=main", "--format=%D") == ["2"],
            60,
        )
        try:
            yield environment
        finally:
            query_cluster("scancel", "--user=root")
            wait_until(lambda: not query_cluster("squeue", "--noheader"))

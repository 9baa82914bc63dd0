"""Which process of how many this is, and which GPUs it takes: pure functions of the flags and variables."""

import dataclasses
import re
import zlib
from collections.abc import Mapping

from jaxattn.errors import InputError

from .config import ProcessConfig

type Environment = Mapping[str, str]

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 30000)  # below those that Linux gives to outgoing connections


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    launcher: str = "flags"
    count: int = 1
    rank: int | None = None
    local_rank: int | None = None
    local_count: int | None = None
    """The processes on this host, if the launcher says."""
    coordinator: str | None = None


def read_launch(flags: ProcessConfig, environment: Environment) -> Launch:
    """Flags win. Of the launchers the innermost does: srun may start mpirun or torchrun, not the reverse."""
    if flags.count == 1:
        return Launch()
    found = _torchrun(environment) or _open_mpi(environment) or _slurm(environment) or Launch()
    given = {key: value for key, value in dataclasses.asdict(flags).items() if value is not None}
    if flags.count not in (None, found.count):  # the variables describe some other set of processes
        found = Launch()
    launch = dataclasses.replace(found, **given)
    if launch.count == 1:
        if given:
            flag = min(given).replace("_", "-")
            raise InputError(f"--processes.{flag} is given for a single process. Add --processes.count.")
        return Launch()
    if launch.rank is None or not 0 <= launch.rank < launch.count:
        raise InputError(
            f"This process's rank is {launch.rank} ({launch.launcher}), among {launch.count} processes. "
            f"Give each its own --processes.rank, from 0 to {launch.count - 1}."
        )
    host, _, port = (launch.coordinator or "").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(
            f"The {launch.count} processes ({launch.launcher}) need an address to meet at, and have "
            f"{launch.coordinator!r}. Pass --processes.coordinator HOST:PORT, a free port on rank 0's host."
        )
    return launch


def choose_gpus(launch: Launch, visible: int) -> list[int]:
    """This process's GPUs, as indices among the `visible` ones that CUDA_VISIBLE_DEVICES leaves it."""
    if visible <= 1 or launch.local_rank is None or launch.local_count == 1:
        return list(range(visible))
    if (sharing := max(launch.local_count or 0, launch.local_rank + 1)) > visible:
        raise InputError(
            f"{sharing} processes on this host see {visible} GPUs, so two would share one. Start at most "
            f"{visible} on a host, or give each process one GPU of its own in CUDA_VISIBLE_DEVICES."
        )
    return [launch.local_rank]


def describe_mapping(launch: Launch, host: str, visible: int, environment: Environment) -> str:
    """One line, with each GPU under the name that CUDA_VISIBLE_DEVICES gives it."""
    listed = environment.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else list(map(str, range(visible)))
    taken = [names[index].strip() for index in choose_gpus(launch, visible)]
    devices = f"GPU {', '.join(taken)} ({visible} visible)" if taken else "no GPU"
    local = "" if launch.local_rank is None else f", local rank {launch.local_rank}"
    who = f"rank {launch.rank} of {launch.count} ({launch.launcher})" if launch.count > 1 else "one process"
    return f"{who} on {host}{local}: {devices}"


def _torchrun(environment: Environment) -> Launch | None:
    if "WORLD_SIZE" not in environment or "RANK" not in environment:
        return None
    return Launch(
        launcher="torchrun",
        count=_number(environment, "WORLD_SIZE") or 1,
        rank=_number(environment, "RANK"),
        local_rank=_number(environment, "LOCAL_RANK"),
        local_count=_number(environment, "LOCAL_WORLD_SIZE"),
        coordinator=_named_coordinator(environment),
    )


def _open_mpi(environment: Environment) -> Launch | None:
    if not (count := _number(environment, "OMPI_COMM_WORLD_SIZE")):
        return None
    local_count = _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE")
    job = environment.get("PMIX_NAMESPACE") or environment.get("OMPI_MCA_ess_base_jobid", "")
    return Launch(
        launcher="Open MPI",
        count=count,
        rank=_number(environment, "OMPI_COMM_WORLD_RANK"),
        local_rank=_number(environment, "OMPI_COMM_WORLD_LOCAL_RANK"),
        local_count=local_count,
        # Open MPI does not say where rank 0 runs.
        coordinator=_named_coordinator(environment)
        or (f"{LOOPBACK}:{_port_of(job)}" if local_count == count else None),
    )


def _slurm(environment: Environment) -> Launch | None:
    # A batch script has SLURM_NTASKS too, but is one process. Only srun sets the step's variables.
    if not (count := _number(environment, "SLURM_STEP_NUM_TASKS")):
        return None
    tasks = [  # "4(x2),3" stands for 4, 4, 3
        int(tasks)
        for tasks, hosts in re.findall(
            r"(\d+)(?:\(x(\d+)\))?", environment.get("SLURM_STEP_TASKS_PER_NODE", "")
        )
        for _ in range(int(hosts or 1))
    ]
    node = _number(environment, "SLURM_NODEID") or 0
    # The first of "gpu[07-09,12],login" is gpu07.
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", environment.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    port = _port_of(f"{environment.get('SLURM_JOB_ID')}.{environment.get('SLURM_STEP_ID')}")
    return Launch(
        launcher="Slurm",
        count=count,
        rank=_number(environment, "SLURM_PROCID"),
        local_rank=_number(environment, "SLURM_LOCALID"),
        local_count=tasks[node] if node < len(tasks) else None,
        coordinator=_named_coordinator(environment) or (f"{host}:{port}" if host else None),
    )


def _named_coordinator(environment: Environment) -> str | None:
    if address := environment.get("JAX_COORDINATOR_ADDRESS"):
        return address
    host, port = environment.get("MASTER_ADDR"), _number(environment, "MASTER_PORT")
    if not host or port is None:
        return None
    # torchrun's own store may be listening on MASTER_PORT.
    return f"{host}:{port + (environment.get('TORCHELASTIC_USE_AGENT_STORE') == 'True')}"


def _port_of(job: str) -> int:
    """The same in all processes of a job, and most likely another for the next job on the host."""
    return _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]


def _number(environment: Environment, name: str) -> int | None:
    if not (text := environment.get(name, "").strip()):
        return None
    if not text.isdecimal():
        raise InputError(f"The variable {name} is {text!r}. Set it to a whole number, or unset it.")
    return int(text)

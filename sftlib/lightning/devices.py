"""How many processes a run has and what they run on, from the settings and the launcher."""

import os
import warnings
from dataclasses import dataclass

import torch
from lightning.fabric.plugins.environments import mpi
from lightning.pytorch.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from sftlib.distributed.hardware import count_gpus, usable_cpus
from sftlib.distributed.parallel_layout import require_divisible
from sftlib.errors import InputError
from sftlib.settings.model import StrategySettings

# A login node has srun, and running without it is no mistake. The hint also quotes the command, with any secret in it.
warnings.filterwarnings("ignore", "The `srun` command is available")

MPI_LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMI_ID", "PMIX_RANK", "MV2_COMM_WORLD_SIZE")


@dataclass(frozen=True)
class Devices:
    on_node: list[torch.device]
    nodes: int
    launcher: str | None  # torchrun or SLURM; otherwise Lightning starts the other ranks
    is_fixed: bool  # by the settings or a launcher; otherwise a Trainer's own `devices` may decide

    @property
    def processes(self) -> int:
        return len(self.on_node) * self.nodes


def choose_devices(settings: StrategySettings) -> Devices:
    launcher, count, nodes = _launch() or (None, settings.devices, settings.num_nodes)
    for flag, asked, started in (("--devices", settings.devices, count), ("--num-nodes", settings.num_nodes, nodes)):
        if asked not in (None, started):
            raise InputError(f"{flag} {asked} disagrees with {launcher}, which started {started}; leave it out")
    gpus, cpus = count_gpus(settings.accelerator, count or 1), len(usable_cpus())
    if count and not launcher and not gpus and count > cpus:
        raise InputError(f"--devices {count} is more than this machine's {cpus} CPU core(s); use {cpus} or fewer")
    is_fixed = count is not None
    if count is None:
        count = 1 if settings.strategy == "single" else max(1, gpus)
    if gpus:
        on_node = [torch.device("cuda", index) for index in range(count)]
    else:
        on_node = [torch.device("cpu")] * count
    devices = Devices(on_node, nodes or 1, launcher, is_fixed)
    if settings.strategy == "single" and devices.processes > 1:
        raise InputError(f"--strategy single runs one process, not {devices.processes}; use ddp or fsdp2")
    require_divisible(devices.processes, settings.tensor_parallel, settings.replicas)
    return devices


class _SrunEnvironment(SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        pass  # Lightning would refuse `srun -n`, whose tasks `_launch` has found to be spread evenly


def cluster_environment(devices: Devices) -> ClusterEnvironment | None:
    """None leaves it to Lightning, which takes any process in a SLURM job for one of srun's tasks."""
    if devices.launcher == "SLURM":
        return _SrunEnvironment()
    if "SLURM_NTASKS" in os.environ and devices.launcher is None:
        return LightningEnvironment()
    return None


def keep_mpi_unloaded() -> None:
    """Every Trainer starts MPI to ask for its size, which raises where mpi4py is installed and MPI is not.

    A cluster environment on the strategy would prevent that too, but would clash with one that a user gives.
    """
    if not any(name in os.environ for name in MPI_LAUNCHER_VARIABLES):
        mpi._MPI4PY_AVAILABLE = False  # type: ignore[assignment]


def _launch() -> tuple[str, int, int] | None:
    """Any launcher, its processes on each node, and its nodes. torchrun comes first, as it may run under SLURM."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        on_node, world = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
        return "torchrun", on_node, world // on_node
    # sbatch also sets SLURM_NTASKS, for a script that runs once. Only srun sets the step's.
    world, nodes = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")), int(os.environ.get("SLURM_STEP_NUM_NODES", "1"))
    if SLURMEnvironment.detect() and world > 1:
        if world % nodes:
            raise InputError(f"srun has started {world} tasks on {nodes} nodes; give it --ntasks-per-node")
        return "SLURM", world // nodes, nodes
    return None

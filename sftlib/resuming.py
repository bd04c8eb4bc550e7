"""A setting that a resume leaves out has the run's own value. Nothing here imports torch.

A setting takes the last of these that gives it: its default, the run's record, a recipe, the flags that the run was
given, and the flags that are given now.
"""

import glob
import os
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import Any

import fiddle as fdl

from sftlib import config as run_config
from sftlib.checkpoint import layout
from sftlib.checkpoint.mirror import Mirror
from sftlib.checkpoint.record import RunRecord
from sftlib.console import tell
from sftlib.errors import InputError
from sftlib.paths import HIDDEN
from sftlib.settings.run import GROUP_OF, GROUPS, OutputSettings, Run
from sftlib.settings.sources import is_mapping, names_objects

# These describe one start and not the run. Leave to run code comes from the user, never from a file.
_OF_ONE_START = (
    *("ckpt_folder", "auto_resume", "resume", "stop_at_step", "max_time"),
    *("verbose", "show_layout", "trust_remote_code"),
)
_SHARDING = ("strategy", "tensor_parallel", "replicas", "cpu_offload")
_PROCESSES = ("devices", "num_nodes")
_MODELS = ("model", "base_model", "init_adapter", "teacher")
_PATHS = (*_MODELS, "chat_template", "labels", "data", "val_data", "ckpt_mirror")

# A setting that is given anew, and the run's own settings that give way to it.
_REPLACES = {
    "epochs": ("max_steps",),
    "model": ("revision", "base_model"),
    "save_minutes": ("save_every",),
    "val_data": ("val_fraction",),
    "val_split": ("val_fraction",),
    "val_fraction": ("val_data", "val_split"),
    "prompt_column": ("prompt_template",),
    "prompt_template": ("prompt_column",),
    **dict.fromkeys(_SHARDING, _SHARDING),
}


def inherit(config: fdl.Config[Run], given: Collection[str], *, waits: bool = True) -> RunRecord | None:
    """Fill in `config` from the record of the run that it resumes, and give that record, if there is one.

    `given` names the settings that the user gave. Unless it `waits`, a mirror that is down is passed over.
    """
    output = OutputSettings(**fdl.ordered_arguments(config.output))
    record = _record_to_resume(output, waits)
    if record is None:
        return None
    present = {name: value for group in GROUPS for name, value in fdl.ordered_arguments(getattr(config, group)).items()}
    own = {name: value for name, value in record.settings.items() if name not in _OF_ONE_START}
    for name in given:
        if name in _REPLACES and (present.get(name) != own.get(name) or name not in record.flags):
            own = {other: value for other, value in own.items() if other not in _REPLACES[name]}
    if _has_other_processes(record, {name: present.get(name) for name in _PROCESSES if name in given}):
        own = {name: value for name, value in own.items() if name not in (*_SHARDING, *_PROCESSES)}
    if own.get("ckpt_mirror") and "ckpt_mirror" not in given and not _is_where_it_was(record, output):
        tell(f"The mirror {own.pop('ckpt_mirror')} is not used, as it was another folder's; --ckpt-mirror gives one.")

    for name, value in own.items():
        is_open = name not in given and (name not in present or name in record.flags)
        if name in GROUP_OF and is_open:
            _require_usable(name, value)
            run_config.set_field(config, name, _from_here(value, record.directory) if name in _PATHS else value)
    return record


def _record_to_resume(output: OutputSettings, waits: bool) -> RunRecord | None:
    """A run with no checkpoint starts afresh, and so takes nothing from an earlier try."""
    if output.names_checkpoint:
        return RunRecord.beside(Path(str(output.resume)).expanduser())
    if not output.resumes_newest:
        return None
    folder = Path(str(output.ckpt_folder)).expanduser()
    local = RunRecord.of_run(folder) if layout.checkpoints(folder) else None
    if not output.ckpt_mirror:
        return local
    mirrored = Mirror(output, folder).resumable_record(waits=waits and local is None)
    if mirrored is None:
        return local
    is_later = local is None or (mirrored.owner == local.owner and mirrored.abandons_after(local) is not None)
    return mirrored if is_later else local


def _has_other_processes(record: RunRecord, given: dict[str, Any]) -> bool:
    """Tell whether the run's layout may not fit. A launcher decides the number of processes, or else --devices."""
    if launched := os.environ.get("WORLD_SIZE" if "LOCAL_WORLD_SIZE" in os.environ else "SLURM_STEP_NUM_TASKS"):
        return int(launched) != record.chosen.get("ranks")
    if any(value != record.settings.get(name) for name, value in given.items()):
        return True
    return (
        not record.settings.get("devices") and record.chosen.get("accelerator") == "cpu" and record.chosen["ranks"] > 1
    )


def _is_where_it_was(record: RunRecord, output: OutputSettings) -> bool:
    then, now = record.settings.get("ckpt_folder"), output.ckpt_folder
    if then is None or now is None:
        return False
    return Path(record.directory or ".", Path(then).expanduser()).resolve() == Path(now).expanduser().resolve()


def _require_usable(name: str, value: Any) -> None:
    """Refuse to leave out what a record cannot give."""
    if name == "ckpt_mirror" and HIDDEN in str(value):
        raise InputError(
            f"the run has the mirror {value}, whose login is not stored; give --ckpt-mirror again, or go on without "
            "it by --set ckpt_mirror=None"
        )
    if name == "metric" and value:
        flags = " ".join(f"--metric {shlex.quote(metric)}" for metric in value)
        raise InputError(
            f"the run has {flags}, and code is never run on a file's word; give that again, or go on without it by "
            "--set metric=None"
        )
    is_object = name == "format" and names_objects({name: value}, ())
    if is_object or (name in ("data", "val_data") and names_objects({}, value)):
        raise InputError(f"the run was given its {name} as a Python object, which is not stored; give it again")


def _from_here(value: Any, directory: str | None) -> Any:
    """Give a path that was relative to the run's working `directory` as it is found from this one."""
    if isinstance(value, list):
        return [_from_here(item, directory) for item in value]
    if is_mapping(value):
        return value | {"source": _from_here(value["source"], directory)}
    if isinstance(value, str) and directory and Path(directory) != Path.cwd():
        there = os.path.join(directory, value)  # noqa: PTH118
        if os.path.exists(there) or glob.glob(there, recursive=True):  # noqa: PTH110, PTH207 (which never raise)
            return there
    return value

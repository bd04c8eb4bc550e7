"""Check that a mirror is this run's, and only then fill the run's folder from it, before training starts."""

import contextlib
import time
from fnmatch import fnmatch
from pathlib import Path

from sftlib.checkpoint import atomic, layout, metrics, store
from sftlib.checkpoint.manifest import Damaged, read_verified
from sftlib.checkpoint.mirror_link import ANOTHER, MirrorLink
from sftlib.checkpoint.record import UPDATE, RunRecord, changes
from sftlib.console import say, warn
from sftlib.errors import InputError, SftlibError

FIRST_PAUSES = (0, 1, 2)  # seconds before each try, after which a run that can do without the mirror does so


def restore(link: MirrorLink, planned: RunRecord) -> list[Path]:
    """Refuse a mirror of another run than the `planned` one, and fetch what is newer. Gives what was set aside."""
    set_aside: list[Path] = []
    if link.settings.resumes_newest and not _newest_whole(link.run):  # a fresh start would abandon what is there
        link.persistently(lambda: _restore(link, planned, set_aside))
        return set_aside
    for pause in FIRST_PAUSES:
        time.sleep(pause)
        try:
            _restore(link, planned, set_aside)
            return set_aside
        except SftlibError:
            raise
        except Exception as error:
            link.refuse_if_denied(error)
            link.remote.disconnect()
            failure = error
    link.note_failure(failure)
    return set_aside


def _restore(link: MirrorLink, planned: RunRecord, set_aside: list[Path]) -> None:
    theirs, own = link.look(), RunRecord.of_run(link.run)
    if theirs is None:
        return
    if not link.settings.resumes_newest and not link.settings.resume:
        raise InputError(f"{link.remote.shown} already holds a run; add --auto-resume, or {ANOTHER}")
    if own is None and not link.settings.names_checkpoint:
        _require_planned(link, theirs, planned)
    else:
        link.require_owner(theirs, own or RunRecord())
    own = own or RunRecord()
    link.adopted = theirs
    if link.settings.names_checkpoint:  # the user has said which future counts
        return

    stale_after, abandoned_after = theirs.abandons_after(own), own.abandons_after(theirs)
    if stale_after is not None and abandoned_after is not None:
        raise link.refusal_of_two_futures()
    if stale_after is not None and store.weights_after(link.run, stale_after):
        set_aside += metrics.set_aside_after(link.run, stale_after)
        set_aside += [store.set_aside(link.run, folder) for folder in store.weights_after(link.run, stale_after)]
    _fetch_newest(link, abandoned_after)


def _require_planned(link: MirrorLink, theirs: RunRecord, planned: RunRecord) -> None:
    """A new folder has no owner to compare. With no checkpoint to go on from, the settings must be the same too."""
    found = planned.differences(theirs)
    if not link.remote.checkpoints():
        names = ["model"] * ("base" not in theirs.identity) + ["data"] * (not theirs.identity)
        names += ["epochs", "max_steps", "seed", "lora_r", "lora_alpha", "lora_targets", *UPDATE]
        found += changes({name: theirs.settings[name] for name in names if name in theirs.settings}, planned.settings)
    if found:
        shown = "; ".join(dict.fromkeys(found))
        raise InputError(f"{link.remote.shown} holds another run, as {shown}. Restore those values, or {ANOTHER}")


def _newest_whole(run: Path) -> int:
    for step, path in reversed(layout.checkpoints(run).items()):
        with contextlib.suppress(Damaged):
            read_verified(path)
            return step
    return 0


def _fetch_newest(link: MirrorLink, abandoned_after: int | None) -> None:
    """With the finished model and the run's files, unless this folder has a later record than the mirror."""
    local = _newest_whole(link.run)
    steps = {step: name for step, name in link.remote.checkpoints().items() if step > local}
    newer = [name for step, name in steps.items() if abandoned_after is None or step <= abandoned_after]
    if newer and abandoned_after is None:
        _fetch_run_files(link)  # first, so that no checkpoint is ever here without its metrics
    for name in reversed(newer):
        if fetch(link, name):
            if abandoned_after is None and link.remote.step_of_final() not in (None, store.step_of_final(link.run)):
                fetch(link, layout.FINAL)
            return
    if newer and not local:
        raise Damaged(f"no checkpoint in {link.remote.shown} is whole; restore one, or {ANOTHER}")


def _fetch_run_files(link: MirrorLink) -> None:
    link.adopted.write(link.run, link.is_private)  # first, as it marks the folder
    for name in sorted(link.remote.files):
        is_run_file = any(fnmatch(name, pattern) for pattern in layout.RUN_FILES) and name.count("/") <= 1
        if is_run_file and name != layout.RUN_INFO:
            (link.run / name).parent.mkdir(exist_ok=True)
            text = (link.remote.read(name) or b"").decode(errors="replace")
            atomic.write_text(link.run / name, text, link.is_private)


def fetch(link: MirrorLink, name: str) -> bool:
    """A checkpoint or the finished model. Gives whether it was whole."""
    say(f"Fetching {name} from {link.remote.shown}")
    if (link.run / name).exists():
        say(f"The one that was here is set aside in {store.set_aside(link.run, link.run / name)}")
    try:
        link.remote.download(name, link.run / name)
    except Damaged as problem:
        warn(f"{problem}, so it is passed over")
        return False
    return True

"""Fill a run's folder from its mirror, before training starts."""

import contextlib
import json
import time
from fnmatch import fnmatch

from sftlib.checkpoint import atomic, layout, store
from sftlib.checkpoint.manifest import Damaged, read_verified
from sftlib.checkpoint.mirror_link import MirrorLink
from sftlib.checkpoint.remote import RemoteFolder
from sftlib.console import say, warn
from sftlib.errors import SftlibError

FIRST_PAUSES = (0, 1, 2)  # seconds before each try, after which a run that can do without the mirror does so


def restore(link: MirrorLink, *, resumes: bool) -> None:
    """Refuse a mirror of another run. If the run `resumes`, fetch a checkpoint newer than the local ones."""
    local = _newest_whole(link) if resumes else 0
    if resumes and not local:  # a fresh start would throw away whatever the mirror has
        link.persistently(lambda: _fetch_newest(link, 0))
        return
    for pause in FIRST_PAUSES:
        time.sleep(pause)
        try:
            link.connect()
            if resumes:
                _fetch_newest(link, local)
            return
        except SftlibError:
            raise
        except Exception as error:
            link.refuse_if_denied(error)
            link.is_connected, failure = False, error
    link.note_failure(failure)


def _newest_whole(link: MirrorLink) -> int:
    for step, path in reversed(store.checkpoints(link.run).items()):
        with contextlib.suppress(Damaged):
            read_verified(path)
            return step
    return 0


def _fetch_newest(link: MirrorLink, after: int) -> None:
    link.connect()
    newer = [name for step, name in link.remote.checkpoints().items() if step > after]
    for name in reversed(newer):
        _fetch_run_files(link)  # first, so that no checkpoint is ever here without its metrics
        if fetch(link, name):
            if link.remote.has_final and not (link.run / layout.FINAL).exists():
                fetch(link, layout.FINAL)
            return
    if newer and not after:
        raise Damaged(f"no checkpoint in {link.remote.shown} is whole; restore one, or choose another --ckpt-mirror")


def _fetch_run_files(link: MirrorLink) -> None:
    for pattern in sorted(layout.RUN_FILES, key=lambda name: name != layout.RUN_INFO):  # which marks the folder
        for name in sorted(own for own in link.remote.files if fnmatch(own, pattern) and own.count("/") <= 1):
            content = link.remote.read(name) or b""
            (link.run / name).parent.mkdir(exist_ok=True)
            atomic.write_text(link.run / name, content.decode(errors="replace"))


def fetch(link: MirrorLink, name: str) -> bool:
    """A checkpoint or the finished model. Gives whether it was whole."""
    say(f"Fetching {name} from {link.remote.shown}")
    if (link.run / name).exists():  # it is damaged
        store.set_aside(link.run, link.run / name)
    try:
        link.remote.download(name, link.run / name)
    except Damaged as problem:
        warn(f"{problem}, so it is passed over")
        return False
    return True


def mirrored_revision(url: str, model: str) -> str | None:
    with contextlib.suppress(Exception):  # whatever is wrong with the mirror is said when it is restored from
        remote = RemoteFolder(url)
        remote.connect()
        info = json.loads(remote.read(layout.RUN_INFO) or b"")
        return info["chosen"].get("revision") if info["settings"]["model"] == model else None
    return None

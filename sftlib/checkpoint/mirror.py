"""Keep a copy of a run elsewhere, for a machine whose disk may go with it. Only rank 0 has one.

A thread brings the copy up to date. Before each upload it lists the store, checks whose it is, and sends what is
missing. It keeps no queue, so a store that is slow or down only skips checkpoints that have been pruned meanwhile.
"""

import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

from sftlib.checkpoint import layout, store
from sftlib.checkpoint.manifest import Damaged
from sftlib.checkpoint.mirror_link import LONGEST_PAUSE, MirrorLink
from sftlib.checkpoint.mirror_restore import fetch
from sftlib.checkpoint.record import RunRecord
from sftlib.console import say, warn
from sftlib.errors import InputError, SftlibError
from sftlib.paths import are_private, can_copy

MOST_UPLOADS = 3  # of one folder in one update, after which the store counts as failing


class Mirror:
    def __init__(self, link: MirrorLink) -> None:
        self.link, self.run, self.remote, self.settings = link, link.run, link.remote, link.settings
        self._is_closed = False
        self._refusal: InputError | None = None  # why the store is not this run's to write to, as of the last look
        self._damaged: set[str] = set()  # local folders that cannot be sent
        self._rewound: set[str] = set()  # files of steps that are to be sent whatever their size
        self._record = RunRecord()
        self._newest = 0  # the step of the last checkpoint that has been asked for, which that record is of
        self._changed = threading.Condition()
        self._asked = self._done = 0  # requests, counted
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)

    def start(self, record: RunRecord) -> None:
        """The checkpoints that `record` keeps are fetched if only the mirror has them."""
        last_shared = record.abandons_after(self.link.adopted) or 0
        for step, name in self.remote.checkpoints().items():
            if step in record.kept_steps and step <= last_shared and not (self.run / name).exists():
                self.link.persistently(partial(self._fetch, name))
        self._thread.start()
        self.request(record)

    def _fetch(self, name: str) -> None:
        self.remote.refresh()
        fetch(self.link, name)

    def request(self, record: RunRecord | None = None) -> None:
        """Bring the mirror up to date, in the background."""
        with self._changed:
            self._record = record or self._record
            self._newest = max(layout.checkpoints(self.run), default=0)
            self._asked += 1
            self._changed.notify_all()

    def wait(self, seconds: float) -> bool:
        """Whether every request is done. It raises once the store has been down for too long, or is another's."""
        with self._changed:
            is_done = not self._thread.is_alive() or self._changed.wait_for(lambda: self._done == self._asked, seconds)
        if is_done and self._refusal:
            raise SftlibError(f"the run is whole in {self.run}, but was not copied: {self._refusal}")
        if not is_done:
            outcome = f"the run is whole in {self.run}; to finish its copy, run again with --auto-resume"
            self.link.give_up_if_late(outcome)
        return is_done

    def finish(self) -> None:
        """Ask for the last copy, for which the time to wait starts now."""
        if self.link.failure:
            self.link.failure = time.monotonic(), self.link.failure[1]
        self.request()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _work(self) -> None:
        pause = 1
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self._done < self._asked)
                asked = self._asked
            if self._is_closed:
                return
            refusal = None
            try:
                self._update()
            except InputError as error:
                refusal = error
                if not self._refusal:
                    warn(f"training goes on, but nothing is copied: {error}")
            except Exception as error:  # the stores' clients have no common base for theirs
                self.link.note_failure(error)
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, pause)
                pause = min(2 * pause, LONGEST_PAUSE)
                continue
            if self.link.failure and not refusal:
                say(f"The mirror {self.remote.shown} is back, and up to date.")
            with self._changed:
                self._done, self._refusal, self.link.failure, pause = asked, refusal, None, 1
                self._changed.notify_all()

    def _update(self) -> None:
        uploads = Counter[str]()
        before_upload = None  # training may be further already, and a slow store never gets to have its newest
        while not self._is_closed:
            with self._changed:
                record, newest = self._record, self._newest
            # A resume from the newest needs the best one to be there. The older ones come last, if there is time.
            steps = [step for step in layout.checkpoints(self.run) if step <= newest]
            steps.sort(key=lambda step: (step not in record.kept_steps, -step))
            names = [layout.checkpoint_path(Path(), step).as_posix() for step in steps]
            self._claim(record)
            self._send_run_files()  # after the listing, so that they have the rows of each checkpoint in it
            self._prune(*before_upload or (record, newest))
            before_upload = record, newest
            name = next(filter(self._is_missing, [*names, layout.FINAL]), None)
            if name is None:
                self._prune(record, newest)
                return
            uploads[name] += 1
            if uploads[name] > MOST_UPLOADS:
                raise OSError(f"it does not keep {name}")
            self._send(name, record)

    def _claim(self, record: RunRecord) -> None:
        """Raise unless the store is this run's. Then set aside what this run has abandoned, as its folder does.

        That comes before the record is sent, so the mirror's folders always belong to the record beside them.
        """
        theirs = self.link.look()
        if theirs is not None:
            self.link.require_owner(theirs, record)
            if theirs.abandons_after(record) is not None:
                raise self.link.refusal_of_two_futures()
            if (step := record.abandons_after(theirs)) is not None:
                self._set_aside_after(step)
        self.link.has_been_ours = True

    def _set_aside_after(self, step: int) -> None:
        later = [name for number, name in self.remote.checkpoints().items() if number > step]
        if (self.remote.step_of_final() or 0) > step:
            later.append(layout.FINAL)
        logs = [name for number, name in self.remote.answers().items() if number > step]
        logs += [name for name in (layout.METRICS, layout.WORST_ROWS) if name in self.remote.files]
        if later:
            for name in [*logs, *later]:
                self.remote.set_aside(name)
            say(f"The mirror's steps past {step} are set aside in {self.remote.shown}/{layout.SET_ASIDE}")
        for name in logs:
            if name in self.remote.files:  # its later rows are computed again, so its size no longer tells its content
                self._rewound.add(name)

    def _send_run_files(self) -> None:
        """The record is first. A file of steps only grows, so its size tells whether it is up to date."""
        for path in [path for pattern in layout.RUN_FILES for path in sorted(self.run.glob(pattern))]:
            name = path.relative_to(self.run).as_posix()
            has_its_size = self.remote.files.get(name) == path.stat().st_size and name not in self._rewound
            if (has_its_size and path.suffix == ".jsonl") or not can_copy(path, self.run):
                continue
            content = path.read_bytes()
            if not has_its_size or self.remote.read(name) != content:
                self.remote.write(name, content, are_private([path], self.run))
            self._rewound.discard(name)

    def _is_missing(self, name: str) -> bool:
        if name in self._damaged or not store.is_own(self.run / name):  # it may have been pruned, for a newer one
            return False
        return not self.remote.has(name, (self.run / name / layout.MANIFEST).read_bytes())

    def _send(self, name: str, record: RunRecord) -> None:
        folder = self.run / name
        theirs = self.remote.read(f"{name}/{layout.MANIFEST}")
        if theirs and name == layout.FINAL and theirs != (folder / layout.MANIFEST).read_bytes():
            self.remote.set_aside(name)
        try:
            self.remote.upload(folder, name, lambda: self._claim(record))
        except Damaged as problem:
            if folder.exists():
                self._damaged.add(name)
                warn(f"{folder} is not copied to the mirror, as {problem}")

    def _prune(self, record: RunRecord, newest: int) -> None:
        whole = self.remote.checkpoints()
        # Until a later checkpoint is whole, the mirror's newest may need an earlier best than `record` keeps.
        needed = [step for step in (newest, *record.kept_steps) if layout.checkpoint_path(self.run, step).exists()]
        if newest not in whole or not all(step in whole for step in needed):
            return
        kept = list(whole) if self.settings.keep_last == "all" else list(whole)[-self.settings.keep_last :]
        for step, name in self.remote.checkpoints(whole=False).items():
            if step not in kept and step not in record.kept_steps and step < newest:
                self.remote.remove(name)

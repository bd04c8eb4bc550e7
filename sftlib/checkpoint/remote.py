"""A run's folder in an object store, or anywhere else that fsspec reaches. It has the layout of the local one.

A folder there is whole once it has its manifest, which is written last and deleted first. Meanwhile a copy of it under
another name says which files are sftlib's own.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.manifest import MODEL_CARD, Damaged, Manifest, read_verified
from sftlib.errors import InputError, first_line
from sftlib.paths import HIDDEN, belongs_to, is_url, stays_inside, without_credentials

_BLOCK_BYTES = 2**24
_UNFINISHED = "manifest.unfinished.json"


class RemoteFolder:
    """Names are paths within the run, such as `checkpoints/step-000002`. Its errors are the store's own."""

    def __init__(self, url: str) -> None:
        import fsspec

        self._url = url
        self.shown = without_credentials(url)
        protocol = fsspec.core.split_protocol(url.rpartition("::")[2])[0]
        if protocol == "memory" or (protocol is None and is_url(url)):
            raise InputError(f"--ckpt-mirror {self.shown} would keep nothing; give a URL such as s3://bucket/run")
        if protocol in ("s3", "s3a", "gs", "gcs") and "@" in url:
            raise InputError("--ckpt-mirror: this store takes no login in its URL; give it in the environment")
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise InputError(f"--ckpt-mirror {self.shown}: {error}; fsspec needs a package for each store") from None
        self._fs: Any = None
        self.files: dict[str, int] = {}  # their sizes as of the last listing, with this process's own changes

    def disconnect(self) -> None:
        """After a failure, the next listing makes a new connection."""
        self._fs = None

    def refresh(self) -> None:
        """List the files."""
        import fsspec

        if self._fs is None:
            self._fs, root = fsspec.url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)
            self._root = root.rstrip("/")
        found = self._fs.find(self._root, detail=True, withdirs=not self._fs.async_impl)
        if found.get(self._root, {}).get("type") == "file":
            raise InputError(f"--ckpt-mirror {self.shown} is a file; give a folder")
        found = {path.removeprefix(f"{self._root}/"): info for path, info in found.items() if path != self._root}
        for name in (name for name, info in found.items() if info.get("islink")):
            raise InputError(f"{self.shown} has a link, {name}, which a copy could go through; remove it")
        self.files = {name: info["size"] for name, info in found.items() if info["type"] == "file"}

    def explain(self, error: BaseException) -> str:
        """The error in a line, without any secret of the URL's."""
        text = without_credentials(first_line(error))
        login = self._url.partition("://")[2].rpartition("@")[0]
        for secret in filter(None, (login.partition(":")[2], self._url.partition("?")[2])):
            text = text.replace(secret, HIDDEN).replace(unquote(secret), HIDDEN)
        return text

    def checkpoints(self, *, whole: bool = True) -> dict[int, str]:
        """By step, oldest first. If not only the `whole` ones, also those that were cut short."""
        endings = (layout.MANIFEST,) if whole else (layout.MANIFEST, _UNFINISHED)
        found = {}
        for name in self.files:
            match = re.fullmatch(rf"({layout.CHECKPOINTS}/step-(\d+))/([^/]+)", name)
            if match and match[3] in endings:
                found[int(match[2])] = match[1]
        return dict(sorted(found.items()))

    def answers(self) -> dict[int, str]:
        matches = (re.fullmatch(rf"{layout.ANSWERS}/step-(\d+)\.jsonl", name) for name in self.files)
        return {int(match[1]): match[0] for match in matches if match}

    def step_of_final(self) -> int | None:
        with suppress(ValueError, KeyError):
            return json.loads(self.read(f"{layout.FINAL}/{layout.MANIFEST}") or b"")["step"]
        return None

    def has(self, name: str, manifest: bytes) -> bool:
        """Whether the folder is there with this manifest, and each of its files at its size."""
        listed = json.loads(manifest)["files"].items()
        is_all_there = all(self.files.get(f"{name}/{own}") == it["size"] for own, it in listed if own != MODEL_CARD)
        return is_all_there and self.read(f"{name}/{layout.MANIFEST}") == manifest

    def read(self, name: str) -> bytes | None:
        return self._fs.cat_file(self._path(name)) if name in self.files else None

    def write(self, name: str, content: bytes, is_private: bool = False) -> None:
        """A reader finds the old content or the new. An object store decides by itself who may read."""
        path = self._prepared(name)
        if self._fs.async_impl:  # an object store, where a write is atomic
            self._fs.pipe_file(path, content)
        else:
            staged = f"{path}.sftlib.partial"
            if is_private and hasattr(self._fs, "chmod"):
                self._fs.touch(staged)
                self._fs.chmod(staged, 0o600)
            self._fs.pipe_file(staged, content)
            self._fs.mv(staged, path)
        self.files[name] = len(content)

    def upload(self, folder: Path, name: str, confirm: Callable[[], object]) -> None:
        """A checkpoint or an export. Its files are opened first, so that pruning cannot take them meanwhile.

        It raises `Damaged` if one is not as it was written. `confirm` is called last, and may raise.
        """
        with ExitStack() as stack:
            try:
                manifest = (folder / layout.MANIFEST).read_bytes()
                names = [own for own in json.loads(manifest)["files"] if belongs_to(folder / own, folder)]
                names = [own for own in names if own != MODEL_CARD or (folder / own).exists()]
                sources = {own: stack.enter_context((folder / own).open("rb")) for own in names}
            except FileNotFoundError as error:
                raise Damaged(f"{error.filename} is missing") from None
            for own, entry in json.loads(manifest)["files"].items():
                if own != MODEL_CARD and (
                    own not in sources or os.fstat(sources[own].fileno()).st_size != entry["size"]
                ):
                    raise Damaged(f"{own} has changed")
            self.remove(name)
            self.write(f"{name}/{_UNFINISHED}", manifest)
            for own, source in sources.items():
                with self._fs.open(self._prepared(f"{name}/{own}"), "wb") as target:
                    shutil.copyfileobj(source, target, _BLOCK_BYTES)
                self.files[f"{name}/{own}"] = source.tell()
        confirm()
        self.write(f"{name}/{layout.MANIFEST}", manifest)
        self._delete(f"{name}/{_UNFINISHED}")

    def download(self, name: str, folder: Path) -> None:
        """`folder` appears only if it matches its manifest. Otherwise this raises `Damaged`."""
        staged = atomic.begin(folder)
        try:
            (staged / layout.MANIFEST).write_bytes(self.read(f"{name}/{layout.MANIFEST}") or b"")
            for own in Manifest.read(staged).files:
                if stays_inside(own) and f"{name}/{own}" in self.files:
                    (staged / own).parent.mkdir(parents=True, exist_ok=True)
                    self._fs.get_file(self._path(f"{name}/{own}"), str(staged / own))
                    atomic.flush(staged / own)
            read_verified(staged)
            atomic.publish(folder)
        except Damaged as error:
            raise Damaged(str(error).replace(str(staged), f"{self.shown}/{name}")) from None
        finally:
            atomic.abandon(folder)

    def remove(self, name: str) -> None:
        """Only the files that the folder's manifest lists."""
        manifest = self.read(f"{name}/{layout.MANIFEST}") or self.read(f"{name}/{_UNFINISHED}")
        if manifest is None:
            return
        self.write(f"{name}/{_UNFINISHED}", manifest)
        listed: list[str] = []
        with suppress(ValueError, KeyError):
            listed = list(json.loads(manifest)["files"])
        paths = [f"{name}/{own}" for own in (layout.MANIFEST, *listed, _UNFINISHED)]
        for path in [path for path in paths if path in self.files]:
            self._delete(path)
        self._remove_empty_folders(paths)

    def _remove_empty_folders(self, paths: Iterable[str]) -> None:
        """Those that held these files. An object store has none."""
        folders = {str(PurePosixPath(path).parent) for path in paths if ".." not in path} - {"."}
        for folder in sorted(folders, reverse=True) if not self._fs.async_impl else ():
            with suppress(OSError):  # it is not empty
                self._fs.rmdir(self._path(folder))

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm_file(self._path(name))
        self.files.pop(name, None)

    def set_aside(self, name: str) -> None:
        stem = f"{layout.SET_ASIDE}/{PurePosixPath(name).name}"
        numbered = (f"{stem}.{number}" for number in itertools.count(1))
        aside = next(place for place in itertools.chain([stem], numbered) if not self._inside(place))
        moved = sorted(self._inside(name), key=lambda own: not own.endswith(layout.MANIFEST))
        for own in moved:
            self._fs.mv(self._path(own), self._prepared(aside + own.removeprefix(name)))
            self.files[aside + own.removeprefix(name)] = self.files.pop(own)
        self._remove_empty_folders(moved)

    def _inside(self, name: str) -> set[str]:
        return {own for own in self.files if f"{own}/".startswith(f"{name}/")}

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _prepared(self, name: str) -> str:
        """The path, once its folder exists. An object store has no folders, and would make the bucket."""
        if not self._fs.async_impl:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

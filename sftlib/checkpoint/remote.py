"""A run's folder in an object store, or anywhere else that fsspec reaches. It has the layout of the local one.

A folder there is whole once it has its manifest, which is written last and deleted first. Meanwhile a copy of it under
another name says which files are sftlib's own.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import unquote

import fsspec

from sftlib.checkpoint import atomic, layout
from sftlib.checkpoint.store import Damaged, Manifest, read_verified
from sftlib.errors import InputError, first_line
from sftlib.paths import HIDDEN, belongs_to, is_url, stays_inside, without_credentials

_FILES_AT_ONCE = 4  # to an object store. s3fs sends ten parts of each at once, and holds 50 MB for each part
_UNFINISHED = "manifest.unfinished.json"


def is_denied(error: Exception) -> bool:
    """Whether a store has refused the login, which no waiting mends. gcsfs has no type of error for that."""
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return True
    return getattr(error, "code", None) in (401, 403) or str(error).startswith("Forbidden")


class RemoteFolder:
    """Names are paths within the run, such as `checkpoints/step-000002`. Its errors are the store's own."""

    def __init__(self, url: str) -> None:
        self._url, self.shown = url, without_credentials(url)
        protocol = fsspec.core.split_protocol(url.rpartition("::")[2])[0]
        if protocol == "memory" or (protocol is None and is_url(url)):
            raise InputError(f"--ckpt-mirror {self.shown} would keep nothing; give a URL such as s3://bucket/run")
        if protocol in ("s3", "s3a", "gs", "gcs") and "@" in url:
            raise InputError("--ckpt-mirror: this store takes no login in its URL; give it in the environment")
        try:
            fsspec.get_filesystem_class(protocol)
        except (ImportError, ValueError) as error:
            raise InputError(f"--ckpt-mirror {self.shown}: {error}; fsspec needs a package for each store") from None
        self.files: dict[str, int] = {}  # their sizes as of the last listing, with this process's own changes

    def connect(self) -> None:
        """Make a new connection, as one that has failed may never work again."""
        self._fs, root = fsspec.url_to_fs(self._url, use_listings_cache=False, skip_instance_cache=True)
        self._root = root.rstrip("/")
        self._has_folders = not self._fs.async_impl  # an object store has none, and its writes are atomic

    def refresh(self) -> None:
        found = self._fs.find(self._root, detail=True, withdirs=self._has_folders)
        if found.pop(self._root, {}).get("type") == "file":
            raise InputError(f"--ckpt-mirror {self.shown} is a file; give a folder")
        self.files = {}
        for path, info in found.items():
            name = path.removeprefix(f"{self._root}/")
            if info.get("islink"):
                raise InputError(f"{self.shown} has a link, {name}, which a copy could go through; remove it")
            if info["type"] == "file":
                self.files[name] = info["size"]

    def explain(self, error: BaseException) -> str:
        """Give the error in a line, without any secret of the URL's."""
        text = without_credentials(first_line(error))
        login = self._url.partition("://")[2].rpartition("@")[0]
        for secret in filter(None, (login.partition(":")[2], self._url.partition("?")[2])):
            text = text.replace(secret, HIDDEN).replace(unquote(secret), HIDDEN)
        return text

    def checkpoints(self, *, whole: bool = True) -> dict[int, str]:
        """List them by step, oldest first. Unless only the `whole` ones, also those that were cut short."""
        marks = layout.MANIFEST if whole else f"{layout.MANIFEST}|{_UNFINISHED}"
        return self._by_step(rf"({layout.CHECKPOINTS}/step-(\d+))/({marks})")

    def answers(self) -> dict[int, str]:
        return self._by_step(rf"({layout.ANSWERS}/step-(\d+)\.jsonl)")

    def _by_step(self, pattern: str) -> dict[int, str]:
        return dict(sorted((int(match[2]), match[1]) for name in self.files if (match := re.fullmatch(pattern, name))))

    def step_of_final(self) -> int:
        with suppress(ValueError, KeyError):
            return json.loads(self.read(f"{layout.FINAL}/{layout.MANIFEST}") or b"")["step"] or 0
        return 0

    def has(self, name: str, folder: Path) -> bool:
        """Whether it holds the local `folder`: the same manifest, and each file at its size."""
        manifest = Manifest.find(folder)
        if manifest is None or not self._has_files(name, manifest):
            return False
        return self.read(f"{name}/{layout.MANIFEST}") == (folder / layout.MANIFEST).read_bytes()

    def _has_files(self, name: str, manifest: Manifest) -> bool:
        listed = manifest.files.items()
        return all(self.files.get(f"{name}/{file}") == it["size"] for file, it in listed if file != layout.MODEL_CARD)

    def read(self, name: str) -> bytes | None:
        return self._fs.cat_file(self._path(name)) if name in self.files else None

    def write(self, name: str, content: bytes, is_private: bool = False) -> None:
        """Write a file, so that a reader finds the old content or the new. An object store decides who may read."""
        path = self._prepared(name)
        if self._has_folders:
            staged = f"{path}.sftlib.partial"
            if is_private and hasattr(self._fs, "chmod"):
                self._fs.touch(staged)
                self._fs.chmod(staged, 0o600)
            self._fs.pipe_file(staged, content)
            self._fs.mv(staged, path)
        else:
            self._fs.pipe_file(path, content)
        self.files[name] = len(content)

    def upload(self, folder: Path, name: str, confirm: Callable[[], None]) -> None:
        """Send a checkpoint or an export, or raise `Damaged`. `confirm` lists the store again before it is whole."""
        manifest, content = Manifest.read(folder), (folder / layout.MANIFEST).read_bytes()
        with ExitStack() as stack:
            # The files are sent by their descriptors' paths, so that pruning cannot take them from under a slow upload.
            sources = {}
            for file, entry in manifest.files.items():
                if (folder / file).is_file() and belongs_to(folder / file, folder):
                    sources[file] = stack.enter_context((folder / file).open("rb"))
                is_intact = file in sources and os.fstat(sources[file].fileno()).st_size == entry["size"]
                if not is_intact and file != layout.MODEL_CARD:
                    raise Damaged(f"{file} is missing or has changed")
            self.remove(name)
            self.write(f"{name}/{_UNFINISHED}", content)
            opened = [f"/dev/fd/{source.fileno()}" for source in sources.values()]
            together = {"batch_size": _FILES_AT_ONCE} if self._fs.async_impl else {}
            self._fs.put(opened, [self._prepared(f"{name}/{file}") for file in sources], **together)
        confirm()
        if not self._has_files(name, manifest):
            raise OSError(f"it does not keep {name}")
        self.write(f"{name}/{layout.MANIFEST}", content)
        self._delete([f"{name}/{_UNFINISHED}"])

    def download(self, name: str, folder: Path) -> None:
        """Fetch a checkpoint or an export. `folder` appears only if it matches its manifest, else it is `Damaged`."""
        with atomic.staging(folder) as staged:
            (staged / layout.MANIFEST).write_bytes(self.read(f"{name}/{layout.MANIFEST}") or b"")
            try:
                for file in Manifest.read(staged).files:
                    if stays_inside(file) and f"{name}/{file}" in self.files:
                        (staged / file).parent.mkdir(parents=True, exist_ok=True)
                        self._fs.get_file(self._path(f"{name}/{file}"), str(staged / file))
                read_verified(staged)
            except Damaged as error:
                raise Damaged(str(error).replace(str(staged), f"{self.shown}/{name}")) from None

    def remove(self, name: str) -> None:
        """Delete the files that the folder's manifest lists, and no others."""
        manifest = self.read(f"{name}/{layout.MANIFEST}") or self.read(f"{name}/{_UNFINISHED}")
        if manifest is None:
            return
        self.write(f"{name}/{_UNFINISHED}", manifest)
        listed = {}
        with suppress(ValueError, KeyError):
            listed = json.loads(manifest)["files"]
        self._delete(f"{name}/{file}" for file in (layout.MANIFEST, *listed, _UNFINISHED))

    def set_aside(self, name: str) -> None:
        """Move a file or a folder, its manifest first, to a free name in set-aside/."""
        aside = layout.unused(Path(layout.SET_ASIDE, Path(name).name), lambda place: bool(self._inside(str(place))))
        moved = sorted(self._inside(name), key=lambda file: not file.endswith(layout.MANIFEST))
        for file in moved:
            new = f"{aside}{file.removeprefix(name)}"
            self._fs.mv(self._path(file), self._prepared(new))
            self.files[new] = self.files.pop(file)
        self._remove_empty_folders(moved)

    def _delete(self, names: Iterable[str]) -> None:
        there = [name for name in names if name in self.files]
        for name in there:
            self._fs.rm_file(self._path(name))
            del self.files[name]
        self._remove_empty_folders(there)

    def _remove_empty_folders(self, files: list[str]) -> None:
        folders = {name.rpartition("/")[0] for name in files if "/" in name and self._has_folders}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # it is not empty
                self._fs.rmdir(self._path(folder))

    def _inside(self, name: str) -> list[str]:
        return [file for file in self.files if f"{file}/".startswith(f"{name}/")]

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _prepared(self, name: str) -> str:
        """Give the path, once its folder exists. In an object store, `makedirs` would make the bucket."""
        if self._has_folders:
            self._fs.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

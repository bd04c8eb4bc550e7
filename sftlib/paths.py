"""What a path may be, and which links in a folder from elsewhere may be followed."""

import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from sftlib.console import warn
from sftlib.errors import InputError

HIDDEN = "<hidden>"  # in place of a secret
LONGEST_NAME = 230  # bytes. File systems take 255, and a folder is written under a longer name first


def is_url(name: object) -> bool:
    """A `Path` has kept only one of the two slashes."""
    return re.match(r"[A-Za-z][\w+.:-]+:/", str(name)) is not None and not os.path.lexists(str(name))


def local_path(name: str | os.PathLike[str]) -> Path:
    """A shell leaves the `~` of `--flag=~/file` as it is, and so does Python."""
    return Path(os.path.expanduser(name))  # noqa: PTH111  Path.expanduser raises on an unknown user


def without_credentials(text: str) -> str:
    """With the login and the query of each URL in it hidden."""
    text = re.sub(r"(?<=://)([^/\s]*:\S*|[^/\s]+)@", f"{HIDDEN}@", text)  # a password may hold any character
    return re.sub(r"(://[^\s?]*\?)[^\s'\"]+", rf"\1{HIDDEN}", text)


def require_local(flag: str, name: object, fix: str = "give a path on this machine") -> None:
    """Or `s3://bucket/run` would become a local folder named `s3:`. The URL is not shown, as it may hold a key."""
    if is_url(name):
        raise InputError(f"{flag} takes a path, not a URL ({str(name).partition(':/')[0]}://...); {fix}")
    if os.path.expanduser(str(name)).startswith("~") and not os.path.lexists(str(name)):  # noqa: PTH111
        raise InputError(f"{flag}: {name} names the home of a user who does not exist; write the path out")
    if any(len(os.fsencode(part)) > LONGEST_NAME for part in Path(str(name)).parts):
        raise InputError(f"{flag}: a name in the path is over {LONGEST_NAME} bytes long; shorten it")


def require_folder_name(flag: str, name: object, fix: str = "give a path on this machine") -> None:
    """For a folder that holds weights, or is to. safetensors and tokenizers open only paths that are UTF-8."""
    require_local(flag, name, fix)
    whole = os.path.realpath(str(name))
    try:
        whole.encode()
    except UnicodeEncodeError:
        raise InputError(f"{flag}: the path {whole} is not UTF-8, which the libraries need; rename it") from None


def require_model_name(flag: str, name: str) -> None:
    """A hub id or a folder."""
    require_local(flag, name, "give a folder, or a hub id such as owner/name")
    if os.path.lexists(name) or not name.isascii():
        require_folder_name(flag, name)


def stays_inside(name: str) -> bool:
    """Whether a name from a manifest is a path within its folder."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def are_private(files: Iterable[Path], folder: Path) -> bool:
    """Whether anyone who can get into `folder` is kept from one of `files`. What quotes them there is then private."""
    folder = folder.resolve()
    for file in (file.resolve() for file in files if file.exists()):
        on_the_way = [parent for parent in file.parents if not folder.is_relative_to(parent)]
        if not file.stat().st_mode & stat.S_IROTH or not all(way.stat().st_mode & stat.S_IXOTH for way in on_the_way):
            return True
    return False


def belongs_to(path: Path, folder: Path) -> bool:
    """Whether a file is the folder's own. A link to elsewhere may lead to a private file."""
    target = path.resolve()
    is_in_hub_cache = target.parent.name == "blobs" and target.parent.parent.name.startswith("models--")
    return is_in_hub_cache or target.is_relative_to(folder.resolve())


def can_copy(path: Path, folder: Path) -> bool:
    """`belongs_to`, with a warning if it does not."""
    if belongs_to(path, folder):
        return True
    warn(f"{path} is left out, as it links to {path.resolve()}, outside its folder; to keep it, copy it in")
    return False

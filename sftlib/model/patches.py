"""What sftlib needs of its libraries and they have no public way to do, each with its reason."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a module, a class or an object until the context ends."""
    before = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:  # it was inherited, as an object's methods are
            delattr(owner, name)

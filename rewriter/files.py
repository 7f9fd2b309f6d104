"""Reading users' text files, and replacing files so that a failure leaves the old one whole, as do its other names."""

from __future__ import annotations

import codecs
import hashlib
import itertools
import json
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rewriter.errors import InputError, brief

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, errors: str = "strict") -> str:
    """A text file as editors and shells save it: UTF-8 or UTF-16, with any byte-order mark and line ending."""
    try:
        data = Path(path).read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig", errors).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {brief(error)}") from error


def parse_toml(text: str) -> dict[str, Any]:
    return tomllib.loads(text)


def is_read_only(path: Path) -> bool:
    """Also for root, whom the system would let write."""
    writable = path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    return not writable or not os.access(path, os.W_OK)


def is_same_file(a: PathLike, b: PathLike) -> bool:
    """Whether two paths lead to one file, which need not exist yet."""
    if os.path.exists(a) and os.path.exists(b):
        return os.path.samefile(a, b)
    return os.path.realpath(a) == os.path.realpath(b)


def entry(path: PathLike) -> Path:
    """The full path of a name in its folder. Links to folders are followed, but not a link of that name."""
    return Path(path).parent.resolve() / Path(path).name


def is_linked(path: Path) -> bool:
    """Whether a file has another name: it is a symbolic link, or one of several hard links."""
    return path.is_symlink() or (path.exists() and path.stat().st_nlink > 1)


def from_here(path: Path) -> Path:
    """A path that we found and the user did not type, as it may be shown: from the current folder."""
    try:
        return Path(os.path.relpath(path))
    except (ValueError, OSError):  # it is on another drive, or the current folder was deleted
        return path


def unused_name(path: str) -> str:
    """`path`, or else the first of `path-2`, `path-3` and so on that nothing has yet."""
    names = (path if number == 1 else f"{path}-{number}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))


def require_apart(path: PathLike, kept: Mapping[Path, str]) -> None:
    """Refuse to write over any of the `kept` files, each of which comes with what it is."""
    require_writable(path)
    for file, what in kept.items():
        if is_same_file(path, file):
            raise InputError(f"cannot write {path}: it is {what}")


def require_writable(path: PathLike) -> None:
    """Fail now, before minutes of work, if `path` plainly cannot be written."""
    try:
        target = entry(path)
        if target.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise InputError(f"cannot write {path}: it is a folder")
        if not target.parent.is_dir():
            raise InputError(f"cannot write {path}: the folder {Path(path).parent} does not exist")
        if target.parent == Path("/dev") or (target.exists() and not target.is_file()):  # /dev/stdout is a link
            raise InputError(f"cannot write {path}: it is not a regular file")
        if target.exists() and not target.is_symlink() and is_read_only(target):
            raise InputError(f"cannot write {path}: it is read-only")
    except (OSError, RuntimeError, ValueError) as error:  # a name too long, a loop of links, a null byte
        raise InputError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied")


def _nameless(folder: Path) -> BinaryIO | None:
    """A new file that not even SIGKILL can leave behind, where the system has such files."""
    if not hasattr(os, "O_TMPFILE"):
        return None
    try:
        return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "w+b")
    except OSError:
        return None


def _give_name(stream: BinaryIO, path: Path) -> None:
    try:  # `src_dir_fd` is unused, but makes Python follow the link
        os.link(f"/proc/self/fd/{stream.fileno()}", path, src_dir_fd=stream.fileno())
    except OSError:
        stream.seek(0)
        with path.open("xb") as copy:
            shutil.copyfileobj(stream, copy)
            copy.flush()
            os.fsync(copy.fileno())


def _sync_folder(folder: Path) -> None:
    """Make a renaming durable before the next file relies on it. Not every system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def cache_folder() -> Path:
    """Where measurements are kept between runs. A folder at the place that Linux has for it is used on any system."""
    from platformdirs import user_cache_path

    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trt-rewriter")
    return (usual if os.path.isdir(usual) else user_cache_path("trt-rewriter", False, opinion=False)).absolute()


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Wait until no other process or thread of this user holds the path. Gives False where there can be no lock.

    Paths share 256 lock files in the cache folder, so none is left beside a model, and a holder must take no second.
    """
    from filelock import FileLock

    lock = cache_folder() / "locks" / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:2]
    with ExitStack() as stack:
        held = False
        with suppress(OSError, NotImplementedError):
            lock.parent.mkdir(parents=True, exist_ok=True)
            held = stack.enter_context(FileLock(lock)).is_locked
        yield held


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A stream whose content replaces `path` in one step when the block ends without an error.

    A link is replaced itself, so the file that it led to stays as it is.
    """
    require_writable(path)
    target = entry(path)
    temporary = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        nameless = _nameless(target.parent)
        with nameless or temporary.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
            if nameless:
                _give_name(stream, temporary)
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode) | stat.S_IWUSR)
        temporary.replace(target)
        _sync_folder(target.parent)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: PathLike, text: str) -> None:
    with replacing(path) as stream:
        stream.write(text.encode(errors="backslashreplace"))

"""Whole programs in the disk cache, so that a later process only has to map them.

An entry's name is a digest of all that decides the program, the model's contents included. It is
written while the program already runs. The program then trades its weights for the mapped ones,
which all processes share.
"""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from threading import Thread
from weakref import WeakValueDictionary

from opweld.compiler.archive import Archive, write_archive
from opweld.compiler.block_program import Runnable
from opweld.compiler.pickling import PICKLE, as_sections, from_sections
from opweld.compiler.specialization import Underspecified
from opweld.errors import OpweldError
from opweld.jit.identity import machine_identity
from opweld.support import disk_cache
from opweld.support.digests import build_digest, digest
from opweld.support.log import log

_writers: dict[str, Thread] = {}  # by the name of their entries


def wait_for_writers() -> None:
    for writer in list(_writers.values()):
        writer.join()


class ProgramStore:
    """The entries of one model with one set of options, which `identity` stands for.

    It and the entries' keys are known by their `repr`. Later entries do not repeat the weights of
    one that `is_base`, but name it. `commit` is called before each writing, and may stop it with
    an error.
    """

    def __init__(
        self,
        identity: object,
        threads: int,
        is_secret: bool,
        commit: Callable[[], None] = lambda: None,
    ) -> None:
        self._identity = build_digest(), machine_identity(), identity
        self._threads, self._is_secret, self._commit = threads, is_secret, commit
        self._mapped = WeakValueDictionary[str, Archive]()
        self._bases: dict[str, Archive] = {}
        self._last_writer: Thread | None = None

    def get(self, key: Hashable, is_base: bool) -> Runnable | Underspecified | None:
        if writer := _writers.get(name := self._name(key)):
            writer.join()
        found = self._read(name, is_base)
        if found is None and not os.access(disk_cache.folder(), os.W_OK):
            # An image is seldom built with the number of CPUs that it is run with.
            others = disk_cache.folder().glob(f"{name.split('-')[0]}-*.program")
            with suppress(OSError, StopIteration):
                found = self._read(next(others).name, is_base)
        return found

    def put(self, key: Hashable, program: Runnable | Underspecified, is_base: bool) -> None:
        """The interpreter waits for the writing before it exits."""
        name, earlier = self._name(key), self._last_writer

        def write() -> None:
            if earlier:
                earlier.join()
            try:
                self._write(name, program, is_base)
            except (OSError, OpweldError) as error:
                log.info("a program is not cached: %s", error)
            finally:
                _writers.pop(name, None)

        _start(writer := Thread(target=write, name="opweld-cache", daemon=False), name)
        self._last_writer = writer if writer.ident else earlier

    def _name(self, key: Hashable) -> str:
        return f"{digest(repr((self._identity, key)))}-{self._threads}.program"

    def _read(self, name: str, is_base: bool) -> Runnable | Underspecified | None:
        try:
            if (archive := _opened(name)) is None:
                return None
            mapped = dict(self._mapped.copy())
            for base in set(archive.header["bases"]) - mapped.keys():
                if (other := _opened(base)) is not None:
                    mapped[base] = other
            found: Runnable | Underspecified = from_sections(
                archive, self._threads, [*mapped.values()]
            )
        except (OSError, OpweldError, KeyError) as error:  # the last is for an evicted weight
            log.info("the cached program %s is not used: %s", name, error)
            return None
        self._mapped.update({name: archive} | mapped)
        if is_base:
            self._bases |= {k: x for k, x in mapped.items() if k in archive.header["bases"]}
            self._bases[name] = archive
        return found

    def _write(self, name: str, program: Runnable | Underspecified, is_base: bool) -> None:
        self._commit()
        if (twin := self._read(name, is_base)) is None:  # or another process has been quicker
            own, bases = as_sections(program), []
            for other, base in self._bases.copy().items():
                if other != name and (held := set(filter(base.holds, own)) - {PICKLE}):
                    own = {k: x for k, x in own.items() if k not in held}
                    bases.append(other)
            with disk_cache.draft_of(name, sum(map(len, own.values())), self._is_secret) as file:
                write_archive(file, {"name": name, "bases": bases}, own)
            twin = self._read(name, is_base)
            disk_cache.trim(disk_cache.most_bytes())
        if isinstance(program, Runnable) and isinstance(twin, Runnable):
            for segment, mapped in zip(program.segments, twin.segments, strict=True):
                segment.take_weights_of(mapped)


def _opened(name: str) -> Archive | None:
    if (file := disk_cache.opened(name)) is None:
        return None
    with file:
        archive = Archive.open(file, is_cached=True)
    return archive if archive.header.get("name") == name else None


def _start(writer: Thread, name: str) -> None:
    with suppress(RuntimeError):  # the system has no thread to give, or the interpreter is ending
        writer.start()
        _writers[name] = writer

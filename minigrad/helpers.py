"""Settings, counters and small utilities that every layer shares."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, overload

from minigrad import compat
from minigrad.atomic import atomic_write as atomic_write

T = TypeVar("T")


class SettingError(ValueError):
    """An environment variable or a `Context` value that cannot be read."""


def prod(values: Iterable[Any]) -> Any:
    return math.prod(values)


def flatten(groups: Iterable[Iterable[T]]) -> list[T]:
    return [item for group in groups for item in group]


def dedup(items: Iterable[T]) -> list[T]:
    """The items in order of first appearance."""
    return list(dict.fromkeys(items))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


ceildiv = ceil_div  # tinygrad's name


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


_SWITCH_WORDS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


@overload
def getenv(key: str) -> int: ...
@overload
def getenv(key: str, default: T) -> T: ...
def getenv(key: str, default: Any = 0) -> Any:
    """The environment variable `key`, read as the type of `default`. Blank means unset."""
    return _parsed(key, os.environ.get(key, ""), default)


def _parsed(key: str, text: str, default: Any) -> Any:
    text = text.strip()
    if not text:
        return default
    if default is None or isinstance(default, str):
        return text
    try:
        if isinstance(default, int):
            word = text.lower()
            return type(default)(_SWITCH_WORDS[word] if word in _SWITCH_WORDS else int(text))
        return type(default)(text)
    except ValueError:
        expected = "a whole number" if isinstance(default, int) else "a number"
        raise SettingError(f"{key}={text!r}: expected {expected}") from None


class ContextVar(Generic[T]):
    """A setting: read from the environment once, and overridden by `Context`."""

    registry: ClassVar[dict[str, ContextVar[Any]]] = {}

    def __init__(self, key: str, default_value: T) -> None:
        if key in ContextVar.registry:
            raise RuntimeError(f"ContextVar: the setting {key} already exists")
        self.key, self.default = key, default_value
        self.value: T = getenv(key, default_value)
        ContextVar.registry[key] = self

    def __bool__(self) -> bool:
        return bool(self.value)

    def __ge__(self, other: Any) -> bool:
        return self.value >= other

    def __gt__(self, other: Any) -> bool:
        return self.value > other

    def __le__(self, other: Any) -> bool:
        return self.value <= other

    def __lt__(self, other: Any) -> bool:
        return self.value < other


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


THREADS = ContextVar("THREADS", usable_cores())
DEV = ContextVar("DEV", "")
CPU = ContextVar("CPU", 0)
CUDA = ContextVar("CUDA", 0)
DEFAULT_FLOAT: ContextVar[Any] = ContextVar("DEFAULT_FLOAT", "FLOAT32")
ALLOW_TF32 = ContextVar("ALLOW_TF32", 0)
DEBUG = ContextVar("DEBUG", 0)
JIT = ContextVar("JIT", 1)
BEAM = ContextVar("BEAM", 0)
PROFILE = ContextVar("PROFILE", 0)
FUSE = ContextVar("FUSE", 1)
CHECK_KERNELS = ContextVar("CHECK_KERNELS", 0)
CHECK_NAN = ContextVar("CHECK_NAN", 0)
QUANT_KERNEL = ContextVar("QUANT_KERNEL", "")

# Switches of tinygrad's compiler, accepted so that its programs run.
_IGNORED_SETTINGS = frozenset(
    """ALL2ALL ALLOW_DEVICE_USAGE ALLREDUCE_CAST AMX CACHELEVEL CAPTURE_PROCESS_REPLAY CAPTURING
    CCACHE CHECK_OOB DEBUG_RANGEIFY DEVECTORIZE DISABLE_COMPILER_CACHE DISABLE_FAST_IDIV
    DONT_GROUP_REDUCES DONT_REALIZE_EXPAND FUSE_ARANGE FUSE_CONV_BW FUSE_OPTIM IGNORE_BEAM_CACHE
    IGNORE_OOB IMAGE JIT_BATCH_SIZE LRU MAX_KERNEL_BUFFERS NOLOCALS NOOPT NO_COLOR NO_MEMORY_PLANNER
    PARALLEL PCONTIG PICKLE_BUFFERS QUANTIZE RING SCACHE SPEC SPLIT_REDUCEOP TC TC_OPT TC_SELECT
    TRACEMETA TRACK_MATCH_STATS TRANSCENDENTAL TUPLE_ORDER USE_ATOMICS VALIDATE_WITH_CPU VIZ
    WINO""".split()
)


class _Ignored(ContextVar[int]):
    """One of those, for a program that imports it. It reads as off."""

    def __init__(self, key: str) -> None:
        self.key, self.default, self.value = key, 0, 0


class _Training(ContextVar[int]):
    """`Tensor.training` as a setting. It belongs to a thread, so its value is not kept here."""

    tensor: ClassVar[Any]  # the class

    def __init__(self) -> None:
        self.key, self.default = "TRAINING", 0

    @property
    def value(self) -> int:
        return int(self.tensor.training)

    @value.setter
    def value(self, value: int) -> None:
        self.tensor.training = bool(value)


TRAINING = _Training()


class Context(contextlib.ContextDecorator):
    """Overrides settings for a block or a function: `with Context(DEBUG=2): ...`."""

    listeners: ClassVar[list[Callable[[], None]]] = []  # called after each change

    def __init__(self, **settings: Any) -> None:
        self._mode: Any = contextlib.nullcontext()
        if "TRAINING" in settings and "TRAINING" not in ContextVar.registry:
            wanted = _parsed("TRAINING", str(settings.pop("TRAINING")), 0)
            self._mode = TRAINING.tensor.train(bool(wanted))
        for key in settings:
            if key not in ContextVar.registry and key not in _IGNORED_SETTINGS:
                known = ", ".join(sorted(ContextVar.registry))
                raise SettingError(f"Context: unknown setting {key}; the settings are {known}")
        self.settings = {
            key: _parsed(key, value, setting.default) if isinstance(value, str) else value
            for key, value in settings.items()
            if (setting := ContextVar.registry.get(key)) is not None
        }
        self._saved: list[dict[str, Any]] = []

    def __enter__(self) -> Context:
        self._saved.append({key: ContextVar.registry[key].value for key in self.settings})
        self._apply(self.settings)
        self._mode.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._mode.__exit__(*exception)
        self._apply(self._saved.pop())

    @staticmethod
    def _apply(values: dict[str, Any]) -> None:
        for key, value in values.items():
            ContextVar.registry[key].value = value
        for listener in Context.listeners:
            listener()


class _Memory(type):
    leased_bytes = 0
    settle: Callable[[], None] = staticmethod(lambda: None)  # takes dead buffers off that figure

    @property
    def mem_used(cls) -> int:
        cls.settle()
        return cls.leased_bytes

    @mem_used.setter
    def mem_used(cls, nbytes: int) -> None:
        cls.settle()
        cls.leased_bytes = nbytes


class GlobalCounters(metaclass=_Memory):
    """Work done since `reset`, replays included. `mem_used` is a level, so it is never reset."""

    global_ops: ClassVar[int] = 0
    global_mem: ClassVar[int] = 0
    time_sum_s: ClassVar[float] = 0.0
    kernel_count: ClassVar[int] = 0

    @staticmethod
    def reset() -> None:
        GlobalCounters.global_ops = GlobalCounters.global_mem = GlobalCounters.kernel_count = 0
        GlobalCounters.time_sum_s = 0.0


class Timing(contextlib.ContextDecorator):
    """Prints how long a block took. `on_exit` gets the nanoseconds and returns text to append."""

    def __init__(
        self, prefix: str = "", on_exit: Callable[[int], str] | None = None, enabled: bool = True
    ) -> None:
        self.prefix, self.on_exit, self.enabled = prefix, on_exit, enabled

    def __enter__(self) -> Timing:
        self.st = time.perf_counter_ns()
        return self

    def __exit__(self, *exception: object) -> None:
        self.et = time.perf_counter_ns() - self.st
        if self.enabled:
            suffix = self.on_exit(self.et) if self.on_exit else ""
            print(f"{self.prefix}{self.et / 1e6:6.2f} ms{suffix}")


def cache_folder() -> Path:
    if folder := getenv("MINIGRAD_CACHE", ""):
        return Path(os.path.expanduser(folder))
    return Path(getenv("XDG_CACHE_HOME", "") or os.path.expanduser("~/.cache"), "minigrad")


def fetch(
    url: str,
    name: str | os.PathLike[str] | None = None,
    subdir: str | None = None,
    gunzip: bool = False,
    allow_caching: bool = True,
    headers: Mapping[str, str] | None = None,
    sha256: str | None = None,
    extract: bool = False,
) -> Path:
    """A local path as it is, or the file at `url`, downloaded the first time.

    It is kept in the cache, under `subdir` and `name`, unless `name` is a path of its own. `sha256`
    is its digest, after `gunzip`. With `extract` it is a tar archive, and the result is a folder.
    """
    from minigrad import downloads  # slow to import

    if "://" not in url and not (gunzip or sha256 or extract):
        return Path(url)
    source = url if "://" in url else Path(url).resolve().as_uri()
    if isinstance(name, os.PathLike) or (name and os.sep in name):
        target = Path(name)
    else:
        stem = name or downloads.file_name(source, headers or {})
        target = cache_folder() / "downloads" / (subdir or "") / (stem + ".gunzip" * gunzip)
    stale = (
        source.startswith("file:") or not allow_caching or not downloads.is_whole(target, sha256)
    )
    if stale:
        downloads.download(source, target, headers or {}, gunzip, sha256)
    return downloads.extracted(target, stale) if extract else target


def colored(text: Any, color: str | None, background: bool = False) -> str:
    """`text` in a terminal colour. A name in capitals is the bright version."""
    colors = ["black", "red", "green", "yellow", "blue", "magenta", "cyan", "white"]
    if color is None:
        return str(text)
    code = (40 if background else 30) + (60 if color.isupper() else 0) + colors.index(color.lower())
    return f"\x1b[{code}m{text}\x1b[0m"


def __getattr__(name: str) -> Any:
    if name in ("tqdm", "trange"):  # slow to import, so only on request
        import tqdm

        return getattr(tqdm, name)
    if name in _IGNORED_SETTINGS:
        return _Ignored(name)
    if name in compat.__all__:
        return getattr(compat, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

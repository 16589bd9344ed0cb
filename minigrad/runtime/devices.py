"""Device names, the default device, and the backend behind each name."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator

from minigrad.dtype import DType, dtypes
from minigrad.helpers import CPU, CUDA, DEV, SettingError
from minigrad.runtime.backend import Backend
from minigrad.runtime.errors import DeviceError, NoDeviceError
from minigrad.runtime.host import NumpyBackend


def _open_cpu(name: str) -> Backend:
    from minigrad.runtime.cpu.backend import CPUBackend

    return CPUBackend(name)


def _open_cuda(name: str) -> Backend:
    from minigrad.runtime.cuda.backend import CUDABackend

    return CUDABackend(name)


@functools.cache
def _canonical(device: str) -> str:
    kind, colon, number = device.strip().upper().partition(":")
    if kind not in Device.openers or (colon and not (number.isascii() and number.isdigit())):
        raise ValueError(
            f"unknown device {device!r}; the devices are {', '.join(Device.openers)}, "
            "each with an optional number, as in CUDA:1"
        )
    return f"{kind}:{int(number)}" if colon and int(number) else kind


class _Device:
    """`Device["CUDA"]` is that device's backend, opened on first use."""

    def __init__(self) -> None:
        self.openers: dict[str, Callable[[str], Backend]] = {
            "CUDA": _open_cuda,
            "CPU": _open_cpu,
            "NUMPY": NumpyBackend,
        }
        self.opened: dict[str, Backend] = {}
        self._lock = threading.RLock()
        # The environment's CPU=1 or CUDA=1 becomes DEV, so that any of the three can override it.
        if bool(CPU) != bool(CUDA):
            DEV.value = DEV.value or ("CPU" if CPU else "CUDA")
            CPU.value = CUDA.value = 0

    def __getitem__(self, device: str | None) -> Backend:
        name = self.canonicalize(device)
        if name not in self.opened:
            with self._lock:
                if name not in self.opened:
                    self.opened[name] = self.openers[name.partition(":")[0]](name)
        return self.opened[name]

    def canonicalize(self, device: str | None) -> str:
        """The one spelling of a name: "cuda:0" is "CUDA", and None is the default device."""
        if device is None:
            return self.DEFAULT
        if not isinstance(device, str):
            raise TypeError(f"a device is a name such as 'CPU' or 'CUDA:1', not {device!r}")
        return _canonical(device)

    @property
    def DEFAULT(self) -> str:
        if CPU.value or CUDA.value:
            if CPU.value and CUDA.value:
                raise SettingError("CPU=1 and CUDA=1 are both set; choose one, or use DEV")
            return "CPU" if CPU.value else "CUDA"
        if not DEV.value:
            return self.best
        try:
            return self.canonicalize(DEV.value)
        except (TypeError, ValueError) as error:
            raise SettingError(f"DEV: {error}") from None

    @DEFAULT.setter
    def DEFAULT(self, device: str) -> None:
        DEV.value, CPU.value, CUDA.value = self.canonicalize(device), 0, 0

    @property
    def default(self) -> Backend:
        return self[None]

    @functools.cached_property
    def best(self) -> str:
        """The default when no setting names one: CUDA if it is usable, otherwise the CPU."""
        try:
            return self["CUDA"].name
        except NoDeviceError:
            pass
        except DeviceError as error:
            warnings.warn(f"minigrad is using the CPU: {error}", RuntimeWarning, stacklevel=2)
        return "CPU"

    def get_available_devices(self) -> Iterator[str]:
        """The kinds of device that can be opened here, fastest first."""
        for kind in self.openers:
            try:
                yield self[kind].name
            except DeviceError:
                continue


Device = _Device()
Backend.named = Device.__getitem__


def is_dtype_supported(dtype: DType, device: str | None = None) -> bool:
    """Every device computes in every dtype."""
    if device is not None:
        Device.canonicalize(device)
    return dtype in dtypes.all

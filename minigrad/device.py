"""The public names for devices."""

from minigrad.runtime.devices import Device, is_dtype_supported

__all__ = ["Device", "is_dtype_supported"]

"""What can go wrong in a runtime, apart from running out of memory."""


class DeviceError(RuntimeError):
    """A device cannot be opened, or its driver refused a call."""


class NoDeviceError(DeviceError):
    """The machine has no such device, as opposed to one that is not set up."""


class CompileError(RuntimeError):
    """A compiler is missing, or refused a kernel."""

"""Shows where a program's time and memory go. See docs/profiling.md."""

from minigrad.helpers import Context
from minigrad.profiling.profile import Profile, follow_setting

__all__ = ["Profile"]

Context.listeners.append(follow_setting)
follow_setting()

"""The folder `extra/` beside this package, under a name that no other project takes."""

import os

__path__ = [os.path.join(os.path.dirname(os.path.dirname(__file__)), "extra")]

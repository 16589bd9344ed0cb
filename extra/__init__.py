"""Models, tokenizers, generation and the command line.

Many projects have an `extra` of their own, so these modules live under `minigrad.extra`, and
`extra.NAME` is the same module as `minigrad.extra.NAME`. They import each other relatively.
"""

from minigrad.moved import ALIASES

ALIASES["extra"] = "minigrad.extra"

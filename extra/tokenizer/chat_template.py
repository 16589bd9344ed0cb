"""Chat templates. They come with downloaded models, so they run in Jinja's sandbox."""

from __future__ import annotations

import functools
import json
import math
import re
import sys
import time
from typing import Any

MAX_SECONDS = 3.0
MAX_LENGTH = 1 << 20  # of a repeated value, and of the text beyond what its variables account for
_MAX_BITS = 1 << 12
_GROWTH = 8  # how much longer quoting and indenting may make a variable

# Meta's own files carry no template.
LLAMA_2 = (
    "{% for m in messages %}"
    "{% if m.role == 'assistant' %}{{ ' ' ~ (m.content | trim) ~ ' ' ~ eos_token }}{% else %}"
    "{% if loop.first or loop.previtem.role != 'system' %}{{ bos_token ~ '[INST] ' }}{% endif %}"
    "{% if m.role == 'system' %}{{ '<<SYS>>\n' ~ m.content ~ '\n<</SYS>>\n\n' }}"
    "{% else %}{{ (m.content | trim) ~ ' [/INST]' }}{% endif %}{% endif %}{% endfor %}"
)
LLAMA_3 = (
    "{% macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}"
    "{% endmacro %}{{ bos_token }}"
    "{% for m in messages %}{{ header(m.role) ~ (m.content | trim) ~ '<|eot_id|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ header('assistant') }}{% endif %}"
)


def _refuse(message: str) -> None:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _multiply(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        _limit(left.bit_length() + right.bit_length(), _MAX_BITS)
    elif not isinstance(left, float) and not isinstance(right, float):
        _limit(math.prod(x if isinstance(x, int) else len(x) for x in (left, right)), MAX_LENGTH)
    return left * right


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and isinstance(exponent, int):
        _limit((abs(base).bit_length() - 1) * exponent, _MAX_BITS)
    return base**exponent


def _limit(size: int, most: int) -> None:
    if size > most:
        _refuse("it builds too large a value")


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.intercepted_binops = frozenset(["*", "**"])
    environment.binop_table.update({"*": _multiply, "**": _power})
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda x: time.strftime(x))
    # These tags mark the assistant's turns for training, and print nothing.
    template = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", template)
    template = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", template)
    return environment.from_string(template)


def render(template: str, /, **variables: Any) -> str:
    """The template's text. Variables are data: nothing in them is run as a template."""

    def watch(*_: Any) -> Any:
        if time.thread_time() > deadline:
            _refuse(f"it ran for more than {MAX_SECONDS:g} seconds")
        return watch

    tracer = sys.gettrace()
    try:
        compiled = _compile(template)
        most, length, parts = MAX_LENGTH + _GROWTH * len(repr(variables)), 0, []
        deadline = time.thread_time() + MAX_SECONDS
        sys.settrace(watch)
        for part in compiled.generate(variables):
            parts.append(part)
            if (length := length + len(part)) > most:
                _refuse(f"it writes more than {most} characters")
        return "".join(parts)
    except ImportError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise ValueError(f"the model's chat template failed: {error}") from None
    finally:
        sys.settrace(tracer)

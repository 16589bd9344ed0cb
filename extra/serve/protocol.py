"""The requests of OpenAI's API that we take, and its form of error. Any other field is refused."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import AfterValidator, Field
from pydantic_core import from_json

MOST_CHOICES, MOST_STOPS, LONGEST_STOP, MOST_INPUTS = 128, 16, 256, 2048
MOST_ITEMS = 4096  # in a list that is not of ids, or in an object
_Item = TypeVar("_Item")
# Describing a million faults would hold up every other response.
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Few = Annotated[list[_Item], Field(fail_fast=True, max_length=MOST_ITEMS)]
_STRINGS = ("str", "constrained-str")  # as pydantic names a member of a union
_TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    """It becomes the response."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def too_long(message: str, param: str) -> Refusal:
    return Refusal(400, message, param, "context_length_exceeded")


def _only(*values: Any) -> Any:
    """The type of a field that we take only where it asks for nothing."""

    def check(value: Any) -> Any:
        if value not in values:
            raise ValueError(f"{value!r:.60} is not supported")
        return value

    return Annotated[Any, AfterValidator(check)]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected a JSON object")
        if any(isinstance(x, dict) and len(x) > MOST_ITEMS for x in (given, *given.values())):
            raise ValueError(f"an object has more than {MOST_ITEMS} members")
        return {name: value for name, value in given.items() if value is not None}


class Body(_Object):
    model: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(from_json(data, allow_inf_nan=False))
        except pydantic.ValidationError as error:
            raise _refusal_for(error) from None
        except ValueError as error:
            raise Refusal(400, f"the body is not valid JSON: {error}") from None


def _refusal_for(error: pydantic.ValidationError) -> Refusal:
    """Of the ways in which a value fails the members of a union, the deepest says the most."""
    fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
    words = (str(word) for word in fault["loc"])
    place = ".".join(word for word in words if "[" not in word and word not in _STRINGS)[:100]
    if fault["type"] == "extra_forbidden":
        return Refusal(400, f"{place} is not supported", place, "unsupported_parameter")
    reason = fault["msg"].removeprefix("Value error, ")
    return Refusal(400, f"{place or 'the body'}: {reason}", place or None)


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: _only(False) = False  # type: ignore[valid-type]


_Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
_Count = Annotated[int, Field(ge=0)]
_Ids = _List[Annotated[int, Field(ge=0, lt=1 << 31)]]


class Generation(Body):
    """Sampling's own checks apply to its fields. The last four are additions to the API."""

    max_tokens: _Count | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=MOST_STOPS)] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,10}$")], float] = {}
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False


class Completion(Generation):
    prompt: str | _Ids | _Few[str] | _Few[_Ids]
    logprobs: int | None = None
    echo: bool = False
    best_of: _only(1) = 1  # type: ignore[valid-type]
    suffix: _only("") = ""  # type: ignore[valid-type]


_Name = Annotated[str, Field(pattern="^[a-zA-Z0-9_.-]{1,64}$")]


class _Text(_Object):
    type: Literal["text"]
    text: str


class _Invocation(_Object):
    name: _Name
    arguments: str


class _ToolCall(_Object):
    id: str | None = None
    index: int | None = None  # as a stream gave it
    type: Literal["function"] = "function"
    function: _Invocation


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | _Few[_Text] | None = None
    name: str | None = None
    tool_calls: _Few[_ToolCall] = []
    tool_call_id: str | None = None
    annotations: _only([]) = []  # type: ignore[valid-type]


class _Function(_Object):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: _only(False) = False  # type: ignore[valid-type]


class Tool(_Object):
    type: Literal["function"]
    function: _Function


class Chat(Generation):
    messages: Annotated[_Few[Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: _Few[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] = {}
    response_format: _only({"type": "text"}) = None  # type: ignore[valid-type]
    modalities: _only(["text"]) = None  # type: ignore[valid-type]
    service_tier: _only("auto", "default") = None  # type: ignore[valid-type]
    store: _only(False) = False  # type: ignore[valid-type]
    # These label a request, and change nothing in its reply.
    metadata: dict[str, str] = {}
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


class Embedding(Body):
    input: str | Annotated[_List[str], Field(min_length=1, max_length=MOST_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

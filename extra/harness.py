"""Runs the tasks of lm-eval, EleutherAI's evaluation harness, on minigrad's decoders.

python -m extra.harness --model minigrad --model_args pretrained=MODEL,quant=int4 --tasks piqa
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from minigrad import Tensor, TinyJit
from minigrad.quant.layers import check_count

from .generation import Engine, Sampling, complete
from .models.llama import LlamaForCausalLM
from .token_ids import host_ids
from .tokenizer import Tokenizer

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")
_NEW_TOKENS = 256  # as the harness's own models have it
_PROMPTS = 64  # generated together, between updates of the progress bar and the cache


@register_model("minigrad")
class MinigradLM(TemplateLM):
    """`pretrained` is a model with its `tokenizer`, or a source for `from_pretrained(**settings)`.

    `batch_size` texts are scored at once, of which the model sees the last `max_length` tokens.
    """

    def __init__(
        self,
        pretrained: Any,
        tokenizer: Tokenizer | str | None = None,
        batch_size: int | str = 1,
        max_length: int | None = None,
        device: str | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LlamaForCausalLM):
            if tokenizer is None or settings:
                raise ValueError(
                    "a model that is already loaded takes a tokenizer, and no settings"
                )
            self.model = pretrained
        else:
            tokenizer = tokenizer or Tokenizer.from_pretrained(
                pretrained, revision=settings.get("revision")
            )
            # The harness says cuda:0 when no device was asked for, even without a GPU.
            device = None if device == "cuda:0" else device
            self.model = LlamaForCausalLM.from_pretrained(pretrained, device=device, **settings)
        given = isinstance(tokenizer, Tokenizer)
        self.tokenizer: Any = tokenizer if given else Tokenizer.from_pretrained(str(tokenizer))
        self.batch_size: Any = int(batch_size) if str(batch_size).isdecimal() else batch_size
        self.max_length = max_length or self.model.config.context
        check_count("batch_size", self.batch_size)
        if not 2 <= self.max_length <= (context := self.model.config.context):
            raise ValueError(f"max_length must be from 2 to {context}, not {max_length}")

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        start = self.tokenizer.bos_token_id
        return self.eot_token_id if start is None else start

    @property
    def tokenizer_name(self) -> str:
        return str(self.model.name_or_path).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: Any, add_generation_prompt: bool = True) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            tokenize=False,
        )

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:  # a chat template has written the start token already
            start = self.tokenizer.bos_token
            add_special_tokens = not (start and string.startswith(start))
        return self.tokenizer.encode(string, add_special_tokens)

    @TinyJit
    @Tensor.test()
    def _scores(self, ids: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probability of each token that follows, and whether it is the likeliest."""
        logits = self.model(ids).float()
        chances = logits.log_softmax(2).gather(2, following.unsqueeze(2)).squeeze(2)
        return chances, logits.argmax(2) == following

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        for *_key, wanted in requests:
            if len(wanted) > self.max_length:
                raise ValueError(f"a continuation of {len(wanted)} tokens exceeds max_length")
        texts = [(before + wanted)[-self.max_length - 1 :] for _key, before, wanted in requests]
        # Longest first, so that there is little padding and a lack of memory shows at once.
        order = sorted(range(len(texts)), key=lambda place: -len(texts[place]))
        results, device = {}, self.model.device
        for start in tqdm(range(0, len(order), self.batch_size), disable=disable_tqdm):
            places = order[start : start + self.batch_size]
            width = max(len(texts[places[0]]), 2)
            padded = [texts[place] + [0] * (width - len(texts[place])) for place in places]
            ids = host_ids("the tokenized text", padded, self.model.config.vocab_size)
            scores = self._scores(Tensor(ids[:, :-1], device), Tensor(ids[:, 1:], device))
            for place, chances, best in zip(places, *(s.numpy() for s in scores), strict=True):
                (key, _before, wanted), end = requests[place], len(texts[place]) - 1
                own = slice(end - len(wanted), end)
                results[place] = float(chances[own].sum(dtype=np.float64)), bool(best[own].all())
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[place])
        return [results[place] for place in range(len(texts))]

    def loglikelihood_rolling(
        self, requests: Sequence[Any], disable_tqdm: bool = False
    ) -> list[float]:
        totals = []
        for request in tqdm(requests, disable=disable_tqdm):
            ids, first = self.tok_encode(request.args[0]), self.prefix_token_id
            windows = get_rolling_token_windows(ids, first, self.max_length, 1)
            pairs = [(None, *make_disjoint_window(window)) for window in windows]
            totals.append(sum(score for score, _ in self._loglikelihood_tokens(pairs, True)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        alike = collections.defaultdict(list)
        for place, request in enumerate(requests):
            alike[repr(request.args[1])].append(place)
        jobs: list[Any] = [
            (places[start : start + _PROMPTS], *self._generation(requests[places[0]].args[1]))
            for places in alike.values()
            for start in range(0, len(places), _PROMPTS)
        ]
        prompts = {
            place: (self.tok_encode(requests[place].args[0]) or [self.prefix_token_id])[
                count - self.max_length :
            ]
            for places, count, *_ in jobs
            for place in places
        }
        needed = (len(prompts[place]) + count for places, count, *_ in jobs for place in places)
        engine, texts = Engine(self.model, context=max(needed, default=2)), {}
        for places, *settings in tqdm(jobs, disable=disable_tqdm):
            replies = complete(engine, self.tokenizer, map(prompts.get, places), *settings)
            for place, reply in zip(places, replies, strict=True):
                texts[place] = reply.text
                self.cache_hook.add_partial("generate_until", requests[place].args, reply.text)
        return [texts[place] for place in range(len(requests))]

    def _generation(self, given: dict[str, Any]) -> tuple[Any, ...]:
        """The most new tokens, how they are chosen, and the texts that end them."""
        settings = dict(normalize_gen_kwargs(given, _NEW_TOKENS))
        count, stops = settings.pop("max_gen_toks"), list(filter(None, settings.pop("until")))
        del settings["do_sample"]  # the temperature says the same
        if unknown := settings.keys() - _SAMPLING:
            raise ValueError(f"the task's generation setting {min(unknown)!r} is not supported")
        if count >= self.max_length:
            raise ValueError(f"{count} new tokens leave no room in max_length {self.max_length}")
        return count, Sampling(**settings), stops


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()

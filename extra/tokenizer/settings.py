"""tokenizer_config.json and the older files beside it, read as transformers 5 reads them."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..loading.registry import require_known
from ..text_files import decode_json

CONFIG, NAMES, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


def _tokens(**spellings: str) -> dict[str, Any]:
    return {f"{role}_token": spelling for role, spelling in spellings.items()}


_END, _LEFT = "<|endoftext|>", {"padding_side": "left"}
_ROBERTA = _tokens(
    bos="<s>", eos="</s>", cls="<s>", sep="</s>", unk="<unk>", pad="<pad>", mask="<mask>"
)
# The kinds of tokenizer, each with what its config means when it is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "Bert": _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
    | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
    "GPT2": _tokens(bos=_END, eos=_END, unk=_END),
    "Gemma": _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>") | _LEFT,
    "Llama": _tokens(bos="<s>", eos="</s>", unk="<unk>") | _LEFT,
    "Qwen2": _tokens(eos=_END, unk=_END, pad=_END),
    "Roberta": _ROBERTA,
    "XLMRoberta": _ROBERTA,
    "plain": {},  # tokenizer.json says everything
}
_CLASSES = {f"{kind}Tokenizer": kind for kind in DEFAULTS if kind != "plain"}
_CLASSES |= {f"{name}Tokenizer": "Bert" for name in ("DistilBert", "Electra", "MobileBert")}
_CLASSES |= {"BartTokenizer": "Roberta", "TokenizersBackend": "plain"}
_CLASSES |= {
    f"{name}Tokenizer": "plain"
    for name in "PreTrained CodeLlama GPTNeoX MPNet Bloom Cohere".split()
}
_BY_MODEL = {"bert": "Bert", "distilbert": "Bert", "roberta": "Roberta", "gpt2": "GPT2"}
_BY_MODEL |= {"xlm-roberta": "XLMRoberta"} | dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2")
_BY_MODEL |= {"bart": "Roberta", "electra": "Bert", "mobilebert": "Bert"}
_BY_MODEL |= dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "Gemma")
# These name Llama's class, but transformers takes their tokenizer.json as it is.
_OWN_SPACING = ("mistral", "mixtral", "phi3")

_SWITCHES = """
    add_bos_token add_eos_token add_prefix_space legacy do_lower_case strip_accents trim_offsets
    tokenize_chinese_chars split_special_tokens clean_up_tokenization_spaces fix_mistral_regex
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
""".split()
_HONOURED = """
    tokenizer_class added_tokens_decoder additional_special_tokens extra_special_tokens
    model_specific_special_tokens chat_template model_max_length max_len padding_side
    truncation_side model_input_names stop_tokens customary_template
""".split()
# Any other value of these would ask for what we cannot do.
_FIXED = {
    "do_basic_tokenize": True,
    "never_split": [],
    "sp_model_kwargs": {},
    "init_inputs": [],
    "errors": "replace",
    "pad_token_type_id": 0,
}
# Records of how the files were made, and the arguments of some earlier call.
_REMARKS = """
    name_or_path special_tokens_map_file tokenizer_file full_tokenizer_file vocab_file merges_file
    vocab_size processor_class auto_map backend is_local local_files_only from_slow use_fast fast
    trust_remote_code model_type max_length stride truncation_strategy pad_to_multiple_of padding
    truncation return_tensors use_default_system_prompt spaces_between_special_tokens
    response_schema response_template chat_control_tokens sanitize_control_tokens
""".split()


def spelling_of(token: Any) -> str:
    """A token is given as text, or as an object that also says how it is matched."""
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise ValueError(f"a token must be text or have a content, not {token!r:.60}")
    return text


def read_settings(files: Mapping[str, bytes], origin: Path) -> dict[str, Any]:
    def read(name: str) -> dict[str, Any]:
        return decode_json(files[name], str(origin / name)) if name in files else {}

    config, older = read(CONFIG), read(NAMES)
    if "added_tokens_decoder" in config:
        return older | config
    added = {str(number): {"content": token} for token, number in read(ADDED).items()}
    return config | older | ({"added_tokens_decoder": added} if added else {})


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name in _FIXED and value not in (None, _FIXED[name]):
            raise ValueError(f"{name} {value!r:.60} is not supported, only {_FIXED[name]!r}")
        if name in _SWITCHES and value not in (None, True, False):
            raise ValueError(f"{name} must be true or false, not {value!r:.60}")
        if name in ("padding_side", "truncation_side"):
            require_known(name, value, ("left", "right"))
        known = name in (*_SWITCHES, *_HONOURED, *_FIXED, *_REMARKS) or name.endswith("_token")
        if value and not known:  # transformers keeps such a key, and does nothing with it
            warnings.warn(
                f"the tokenizer setting {name!r} is unknown and has no effect", stacklevel=4
            )


def kind_of(settings: Mapping[str, Any], model: Mapping[str, Any], vocabulary: str) -> str | None:
    """One of `DEFAULTS`, if the settings or `model`, which is config.json, tell."""
    named = settings.get("tokenizer_class") or model.get("tokenizer_class")
    if named is None:
        return _BY_MODEL.get(str(model.get("model_type")))
    require_known("tokenizer class", named := str(named).removesuffix("Fast"), _CLASSES)
    own = vocabulary == "tokenizer.json" and model.get("model_type") in _OWN_SPACING
    return "plain" if own else _CLASSES[named]


def named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Special tokens by role. Some models have roles of their own, such as `image_token`."""
    named = {
        role: token
        for role, token in settings.items()
        if role in ROLES or (role.endswith("_token") and isinstance(token, str | dict))
    }
    for name in ("extra_special_tokens", "model_specific_special_tokens"):
        named |= settings[name] if isinstance(settings.get(name), dict) else {}
    ordered = {role: named[role] for role in ROLES if role in named} | named
    return {role: token for role, token in ordered.items() if token}


def listed_tokens(settings: Mapping[str, Any]) -> list[Any]:
    """Special tokens without a role."""
    lists = [settings.get(f"{word}_special_tokens") for word in ("extra", "additional")]
    return next((each for each in lists if each and isinstance(each, list)), [])


def added_tokens(settings: Mapping[str, Any]) -> dict[int, dict[str, Any]]:
    listed = settings.get("added_tokens_decoder") or {}
    return {int(number): listed[number] for number in sorted(listed, key=int)}

"""Cases of two layers of a published model, with random weights, against transformers."""

import tempfile

import torch

from extra.models.bert import Bert
from extra.models.llama import LlamaForCausalLM
from minigrad import Tensor, nn

from .published import DECODERS, ENCODERS, MODELS
from .trial import Input

_MOST_TABLE, _MOST_LOGITS = 1 << 25, 1 << 26  # elements


def _pair(trial, models):
    """A model's name, transformers' model and ours. The architectures take turns."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    kinds = sorted({sizes.model_type for sizes in models.values()} - {None})
    kind = kinds[trial.turn % len(kinds)]
    name = trial.pick(*(name for name, sizes in models.items() if sizes.model_type == kind))
    table = DECODERS if name in DECODERS else ENCODERS
    kind, width, inner, heads, key_heads, head, words, others = table[name]
    if trial.small:
        width, inner, heads, key_heads, head, words = 32, 40, 2, 1, 16, 50
    words = min(words, _MOST_TABLE // width // 512 * 512 + words % 512)
    sizes = dict(hidden_size=width, intermediate_size=inner, num_attention_heads=heads)
    sizes |= dict(others, hidden_dim=inner, moe_intermediate_size=inner)
    if table is DECODERS:
        sizes |= dict(num_key_value_heads=key_heads, head_dim=head, max_position_embeddings=8192)
    config = transformers.AutoConfig.for_model(
        kind, **sizes, vocab_size=words, num_hidden_layers=2, initializer_range=width**-0.5
    )
    config.bos_token_id = config.eos_token_id = None
    config.pad_token_id = 1 if "roberta" in kind else None  # its positions are counted from it
    if getattr(config, "attn_logit_softcapping", None):
        config._attn_implementation = "eager"  # in some releases the default leaves the cap out
    builder, loader = transformers.AutoModelForCausalLM, LlamaForCausalLM
    if table is ENCODERS:
        builder, loader = transformers.AutoModel, Bert
    torch.manual_seed(trial.seed)
    with torch.device(trial.device), tempfile.TemporaryDirectory() as folder:
        theirs = builder.from_config(config, dtype=getattr(torch, trial.dtype)).eval()
        theirs.save_pretrained(folder)
        ours = loader.from_pretrained(folder, dtype=trial.dtype)
        Tensor.realize(*nn.state.get_parameters(ours))
    return name, theirs, ours


def _widened(model, dtype):
    """`to` would also round the rotary frequencies."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def whole_model(trial):
    name, theirs, ours = _pair(trial, MODELS)
    words, gradients = theirs.config.vocab_size, trial.chance(0.3)
    tokens = min(_MOST_LOGITS // words, 4096)
    length = max(trial.count(min(tokens, ours.config.context)), 2)
    batch = trial.count(2 if trial.small else min(tokens // length, 32))
    trial.describe(f"{name} on {batch}x{length}, {gradients=}")
    ids, same_ids = trial.data(Input((batch, length), below=words))
    weights = nn.state.get_state_dict(ours)
    shapes = {key: each.shape for key, each in theirs.named_parameters()}
    # A key's bias has no effect, so its gradient is rounding alone.
    names = [key for key in shapes if "layer" in key and gradients and key in weights]
    names = [key for key in names if not key.endswith(("key.bias", "k_proj.bias", "k_lin.bias"))]
    names = [key for key in names if weights[key].shape == shapes[key]]
    with trial.precise(trial.precision):
        found = [ours(ids)]
        if names:
            upstream, same = trial.data(Input(found[0].shape, 2**-4))
            upstream = upstream.cast(found[0].dtype)
            found += found[0].gradient(*(weights[key] for key in names), gradient=upstream)
        Tensor.realize(*found)

    def reference(dtype):
        with torch.set_grad_enabled(bool(names)):
            result = _widened(theirs, dtype)(same_ids)[0]
        leaves = [theirs.get_parameter(key) for key in names]
        return [result, *(torch.autograd.grad(result, leaves, same.to(result)) if names else ())]

    trial.judge(["the output", *names], found, reference)


def decoding(trial):
    """Each step's logits from the cache, in replays, against one pass over all the tokens."""
    name, theirs, ours = _pair(trial, DECODERS)
    batch, steps = trial.pick(1, trial.count(3 if trial.small else 48)), 6
    prompt = trial.count(min(3000, 8192 // batch))
    trial.describe(f"{name}, {batch} prompts of {prompt}")
    ids = torch.randint(theirs.config.vocab_size, (batch, prompt + steps))
    with trial.precise(trial.precision):
        tokens = ids.numpy()
        output = ours.generate(tokens[:, :prompt], teacher_outputs=tokens, output_scores=True)
        found = Tensor.stack(*output.scores, dim=1).realize()

    @torch.no_grad()
    def reference(dtype):
        model = _widened(theirs, dtype)
        return [model(ids[:, :-1].to(trial.device), logits_to_keep=steps).logits]

    trial.judge(["the logits"], [found], reference)

"""Cases of one operation with what usually fuses into it."""

import math

import torch
import torch.nn.functional as F

from minigrad import Context, Tensor, nn

from .published import CONVOLUTIONS, MODELS
from .trial import Input, normal

_MOST_ELEMENTS = 1 << 26  # of one tensor, so that 16 processes share a GPU


def _model(trial):
    return trial.pick(*MODELS.values())


def _layer(trial, head=True):
    """The inputs and outputs of one of a model's linear layers."""
    model = _model(trial)
    width, keys = model.width, model.key_heads * model.head
    outputs = [model.heads * model.head, keys, width + 2 * keys, model.inner]
    layers = [*((width, each) for each in outputs), (model.inner, width)]
    if head:  # of a large one, as many words as fit, with the same remainder
        words = min(model.vocabulary, _MOST_ELEMENTS // width // 512 * 512 + model.vocabulary % 512)
        layers += [(width, words), (width, trial.pick(2, 9, 16, 1000))]
    return map(trial.size, trial.pick(*layers))


_EPILOGUES = {
    "nothing": (lambda y, bias, other: y,) * 2,
    "bias": (lambda y, bias, other: y + bias,) * 2,
    "residual": (lambda y, bias, other: y + bias + other,) * 2,
    "float32": (lambda y, bias, other: y.float() * 0.5,) * 2,
    "transposed": (lambda y, bias, other: (y + bias).T.contiguous(),) * 2,
    "gelu": (lambda y, bias, _: (y + bias).gelu("none"), lambda y, bias, _: F.gelu(y + bias)),
    "gate": (lambda y, _, other: y.silu() * other, lambda y, _, other: F.silu(y) * other),
}


def dot(trial):
    depth, columns = _layer(trial)
    rows = trial.count(min(16384, _MOST_ELEMENTS // max(depth, columns)))
    layout, epilogue = trial.pick("nt", "nt", "nt", "nn", "tn", "tt"), trial.pick(*_EPILOGUES)
    gradients = trial.chance(0.3)
    trial.describe(f"{rows}x{depth}x{columns} {layout} with {epilogue}, {gradients=}")

    def spelled(finish):
        def function(x, weight, bias, other):
            x, weight = x.T if layout[0] == "t" else x, weight.T if layout[1] == "t" else weight
            return finish(x @ weight, bias, other)

        return function

    x = normal(*((depth, rows) if layout[0] == "t" else (rows, depth)))
    weight = Input((columns, depth) if layout[1] == "t" else (depth, columns), depth**-0.5)
    specs = x, weight, normal(columns), normal(rows, columns)
    trial.compare(*map(spelled, _EPILOGUES[epilogue]), *specs, gradients=gradients)


def batched_dot(trial):
    """As in attention that is not fused, or in experts of equal load."""
    model, rows, columns = _model(trial), trial.count(1024), trial.count(1024)
    batch = trial.count(min(4 if trial.small else 256, _MOST_ELEMENTS // max(rows, columns) ** 2))
    depth, gradients = trial.size(trial.pick(model.head, model.width)), trial.chance(0.3)
    batch = max(min(batch, _MOST_ELEMENTS // (depth * max(rows, columns))), 1)
    trial.describe(f"{batch} of {rows}x{depth}x{columns}, {gradients=}")
    functions = [lambda x, y: x @ y.transpose(1, 2)] * 2
    specs = normal(batch, rows, depth), normal(batch, columns, depth, scale=depth**-0.5)
    trial.compare(*functions, *specs, gradients=gradients)


def indexed_dot(trial):
    """Each token's rows meet a few matrices of a stack, as in a mixture of experts."""
    count, picks = trial.pick((8, 2), (128, 8), (60, 4), (3, 1))
    count, picks = (min(count, 5), min(picks, 2)) if trial.small else (count, picks)
    depth, columns = map(trial.size, trial.pick((2048, 768), (768, 2048), (1408, 1000), (72, 136)))
    while count * depth * columns > _MOST_ELEMENTS:
        count //= 2
    rows, spec = trial.pick(1, 1, 1, 3, 70), trial.pick(None, None, None, "int4", "rtn5:g32")
    tokens = trial.count(trial.pick(2, 64, 16384 // picks, 16384 // picks) // rows + 1)
    layers, uneven, gradients = trial.pick(1, 2), trial.chance(0.3), trial.chance(0.5)
    trial.describe(
        f"{tokens}x{picks}x{rows} rows by {count} of {depth}x{columns} in {spec}, {layers=}, "
        f"{uneven=}, {gradients=}"
    )

    def by_each_matrix(x, stack, ids):
        x, result = x.expand(tokens, picks, rows, -1), x.new_zeros(*ids.shape, rows, stack.shape[2])
        for number, matrix in enumerate(stack):
            result[ids == number] = x[ids == number] @ matrix
        return result

    def spelled(product):
        def function(x, weight, ids):
            stack = weight.reshape(count, columns, depth)
            ids = ids * ids * ids // count**2 if uneven else ids  # some get none
            result = product(x, stack.transpose(1, 2), ids)
            return product(result.tanh(), stack, ids).sum(1) if layers == 2 else result

        return function

    weight = Input((count * columns, depth), depth**-0.5, quantized=spec)
    specs = normal(tokens, 1, rows, depth), weight, Input((tokens, picks), below=count)
    products = lambda x, stack, ids: x @ stack[ids], by_each_matrix
    trial.compare(*map(spelled, products), *specs, gradients=gradients)


def quantized(trial):
    depth, columns = _layer(trial, head=False)
    whole = "int4 int4 int8 rtn3 rtn4:g32 rtn2:g16 rtn5 rtn6:g32 rtn4:axis=0".split()
    spec = trial.pick(*whole, "nf4", "mxfp4", "fp8:inputs=float", "fp8:g128:inputs=float")
    if spec.endswith("axis=0") and depth * columns % 64:  # its groups must be whole
        columns = 64
    rows, kernel = trial.count(trial.pick(32, 256, 2048)), trial.pick("", "", "", "fused")
    gradients = trial.chance(0.15)
    trial.describe(f"{rows}x{depth}x{columns} in {spec}, {kernel=}, {gradients=}")
    weight = Input((columns, depth), depth**-0.5, quantized=spec)
    functions = [lambda x, weight, bias: x @ weight.T + bias] * 2
    with Context(QUANT_KERNEL=kernel):
        trial.compare(*functions, normal(rows, depth), weight, normal(columns), gradients=gradients)


def attention(trial):
    model, keys = _model(trial), trial.count(4096)
    queries = trial.pick(keys, keys, keys, min(trial.count(512), keys), 1)
    heads, key_heads = (4, trial.pick(1, 2, 4)) if trial.small else (model.heads, model.key_heads)
    while heads * queries * keys > _MOST_ELEMENTS and key_heads > 1:
        heads, key_heads = heads // key_heads * (key_heads // 2), key_heads // 2
    heads = heads if key_heads > 1 else max(min(heads, _MOST_ELEMENTS // (queries * keys)), 1)
    room = _MOST_ELEMENTS // (heads * keys * max(queries, model.head))
    batch, head = trial.count(min(2 if trial.small else 32, room)), trial.size(model.head)
    mask = trial.pick("none", "causal", "causal", "window", "padding", "bias")
    gradients, rate = trial.chance(0.35), 0.1 * trial.chance(0.2)
    window, cap = trial.count(keys), trial.pick(None, None, None, None, 2.0, 50.0)
    sizes = f"{batch}x{heads}/{key_heads}x{queries}x{keys}x{head}"
    trial.describe(f"{sizes}, {mask=}, {rate=}, {cap=}, {gradients=}")

    def seen(arange, lengths):
        key, query = arange(keys), arange(queries)[:, None] + (keys - queries)
        if mask == "padding":
            return key <= lengths.reshape(batch, 1, 1, 1)
        return (key <= query) & (key > query - window) if mask == "window" else key <= query

    def ours(query, key, value, lengths, bias):
        given = None if mask == "none" else bias / 50 if mask == "bias" else None
        given = given if mask in ("none", "bias") else seen(Tensor.arange, lengths)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        mixed = query.scaled_dot_product_attention(
            key, value, given, rate, enable_gqa=True, softcap=cap
        )
        return mixed.transpose(1, 2).flatten(2)

    def theirs(query, key, value, lengths, bias):
        key, value = (each.repeat_interleave(heads // key_heads, 2) for each in (key, value))
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        scores = query @ key.transpose(2, 3) / math.sqrt(head)
        scores = (scores / cap).tanh() * cap if cap else scores
        if mask == "bias":
            scores = scores + bias.to(scores) / 50
        elif mask != "none":
            allowed = seen(lambda n: torch.arange(n, device=scores.device), lengths)
            scores = scores.masked_fill(~allowed, -math.inf)
        weights = scores.softmax(-1)
        weights = weights * trial.dropout_mask(scores.shape, rate).to(scores) if rate else weights
        return (weights @ value).transpose(1, 2).flatten(2)

    specs = [normal(batch, queries, heads, head), *[normal(batch, keys, key_heads, head)] * 2]
    specs += [Input((batch,), below=keys), Input((heads, queries, keys), below=100)]
    trial.compare(ours, theirs, *specs, gradients=gradients)


def convolution(trial):
    inputs, outputs, side, size, stride, groups = trial.pick(*CONVOLUTIONS)
    if trial.small:
        inputs, outputs, side, groups = 6, 6, size + 5, 3 if groups > 1 else 1
    height, width = side, side + trial.pick(0, 0, 1, stride)
    room = _MOST_ELEMENTS // (max(inputs * size**2 // stride**2, outputs) * side**2)
    batch, gradients = trial.count(min(3 if trial.small else 64, room)), trial.chance(0.5)
    options = {"stride": stride, "padding": size // 2 * (size > stride), "groups": groups}
    images = f"{batch}x{inputs}x{height}x{width}"
    trial.describe(f"{images} to {outputs}, {size=}, {stride=}, {groups=}, {gradients=}")
    scale = (inputs // groups * size**2) ** -0.5
    trial.compare(
        lambda x, weight, bias: x.conv2d(weight, bias, **options),
        lambda x, weight, bias: F.conv2d(x, weight, bias, **options),
        normal(batch, inputs, height, width),
        normal(outputs, inputs // groups, size, size, scale=scale),
        normal(outputs),
        gradients=gradients,
    )


def _batch_norm(x, gain):
    norm = nn.BatchNorm(x.shape[1], track_running_stats=False)
    norm.weight = norm.bias = gain
    return norm(x)


_IMAGES = {
    "batch_norm": (_batch_norm, lambda x, gain: F.batch_norm(x, None, None, gain, gain, True)),
    "max_pool": (lambda x, _: x.max_pool2d(3, 2, padding=1), lambda x, _: F.max_pool2d(x, 3, 2, 1)),
    "halving": (lambda x, _: x.max_pool2d(2), lambda x, _: F.max_pool2d(x, 2)),
    "mean_pool": (
        lambda x, _: x.avg_pool2d(3, 2, padding=1),
        lambda x, _: F.avg_pool2d(x, 3, 2, 1),
    ),
    "excite": (lambda x, gain: x * (x.mean((2, 3), keepdim=True) + gain[:, None, None]),) * 2,
}


def images(trial):
    """Pooling and norms, of a user's images or of a convolution's, whose channels are last."""
    _, channels, side, _, stride, _ = trial.pick(*CONVOLUTIONS)
    channels, side = (8, 13) if trial.small else (channels, max(side // stride, 4))
    batch = trial.count(min(3 if trial.small else 64, _MOST_ELEMENTS // (channels * side**2)))
    name, convolved, gradients = trial.pick(*_IMAGES), trial.chance(0.7), trial.chance(0.7)
    trial.describe(f"{name} of {batch}x{channels}x{side}x{side + 1}, {convolved=}, {gradients=}")

    def spelled(function, convolve, eye):
        def both(x, gain):  # this convolution rounds nothing, so the same elements are largest
            same = eye(x).reshape(channels, channels, 1, 1)
            return function(convolve(x, same) if convolved else x, gain)

        return both

    eyes = lambda x: Tensor.eye(channels, dtype=x.dtype), lambda x: torch.eye(channels).to(x)
    functions = map(spelled, _IMAGES[name], (Tensor.conv2d, F.conv2d), eyes)
    specs = normal(batch, channels, side, side + 1), normal(channels)
    # TF32 would cut the values, and so make ties.
    trial.precision = "float32" if trial.precision == "tf32" else trial.precision
    trial.compare(*functions, *specs, gradients=gradients)


def lines(trial):
    """Sorts, whose order is checked through what it selects, and running sums either way."""
    length = trial.pick(trial.count(1 << 20), trial.size(_model(trial).vocabulary))
    count, name = trial.count(_MOST_ELEMENTS // 8 // length), trial.pick("sort", "topk", "cumsum")
    axis, kept, falling = trial.pick(0, 1, 1), trial.count(length), trial.chance(0.5)
    trial.describe(f"{name} of {count} lines of {length}, {axis=}, {kept=}, {falling=}")
    functions = {
        "sort": (
            lambda x, other: other.gather(axis, x.argsort(axis, falling)),
            lambda x, other: other.gather(
                axis, x.sort(dim=axis, descending=falling, stable=True)[1]
            ),
        ),
        "topk": (lambda x, other: x.topk(kept, axis, falling)[0],) * 2,
        "cumsum": (lambda x, other: x.cumsum(axis),) * 2,
    }
    shape = (count, length) if axis else (length, count)
    trial.compare(*functions[name], normal(*shape), normal(*shape))


def _rms_norm(x, other, gain, ids):
    wide = (x + other).float()
    return wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


_ROWS = {
    "rms_norm": (_rms_norm,) * 2,
    "layer_norm": (
        lambda x, other, gain, _: (x + other).layernorm() * gain + gain,
        lambda x, other, gain, _: F.layer_norm(x + other, gain.shape, gain, gain),
    ),
    "softmax": (lambda x, other, gain, _: (x + gain).softmax(-1) * 100,) * 2,
    "cross_entropy": (
        lambda x, _, gain, ids: (x + gain).float().cross_entropy(ids, reduction="none"),
        lambda x, _, gain, ids: F.cross_entropy((x + gain).float(), ids, reduction="none"),
    ),
    "column_means": (lambda x, other, gain, _: (x * other).mean(0) * gain,) * 2,
    "variance": (lambda x, other, gain, _: (x + gain).float().var(),) * 2,
    "running_sum": (lambda x, other, gain, _: (x * gain).float().cumsum(-1),) * 2,
    "transpose": (lambda x, other, gain, _: (x * gain + other).T.contiguous(),) * 2,
    "lookup": (lambda x, other, gain, ids: x[ids % x.shape[0]] * gain + other,) * 2,
    "gate": (
        lambda x, other, gain, _: (x + gain).silu() * other,
        lambda x, other, gain, _: F.silu(x + gain) * other,
    ),
}


def rows(trial):
    model, name = _model(trial), trial.pick(*_ROWS)
    columns = trial.size(trial.pick(model.width, model.inner, model.head, model.vocabulary))
    count, gradients = trial.count(min(32768, _MOST_ELEMENTS // 2 // columns)), trial.chance(0.6)
    trial.describe(f"{name} of {count}x{columns}, {gradients=}")
    specs = *[normal(count, columns)] * 2, normal(columns), Input((count,), below=columns)
    trial.compare(*_ROWS[name], *specs, gradients=gradients)

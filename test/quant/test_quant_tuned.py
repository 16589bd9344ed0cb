"""The tuned method, static groups, and going on after a kill."""

import numpy as np
import pytest
from support.llama import random_ids, reference_model, train_sentencepiece
from support.quant import linear, normal, uncompiled, values  # noqa: F401
from test_quant_methods import correlated

from extra import cli
from extra.calibration import written_windows
from extra.models.llama import LlamaConfig, LlamaForCausalLM
from extra.perplexity import compare
from minigrad import Context, Device, Tensor, dtypes, nn
from minigrad.nn.state import get_state_dict
from minigrad.quant import GPTQConfig, TunedConfig, compute_error, gptq, learning, quantize_, tuned
from minigrad.quant.gptq_refit import Refit
from minigrad.quant.layers import layers_of
from minigrad.quant.residual import residual_streams
from minigrad.quant.rounding import Format, Grid, Groups
from minigrad.quant.sensitivity import Sensitivity, spend_bits

interpreted = pytest.mark.usefixtures("uncompiled")
ROWS = list(random_ids(6, 1, 24))


def small(**settings):
    Tensor.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.1}
    return LlamaForCausalLM(LlamaConfig(**sizes | settings))


def divergence(config, **settings):
    quantize_(model := small(**settings), config)
    test = random_ids(4, 24, seed=1)
    return np.mean(compare(model, small(**settings), test, model.device).divergences)


@interpreted
@pytest.mark.parametrize("size", [8, 12, 28])
def test_static_groups_match_the_textbook(size):
    weight, x = normal(48, 28), correlated(400, 28)
    config = GPTQConfig(4, size, 8, zero="float", clip=False, static_groups=True, calibration=x)
    quantize_(layer := linear(weight), config)
    assert layer.weight.dtype is config.dtype_for(Tensor(weight))
    assert not layer.weight.dtype.act_order

    hessian = x.T.astype(np.float64) @ x
    order, work = np.argsort(-np.diag(hessian)), weight.astype(np.float64)
    hessian += 0.01 * np.diag(hessian).mean() * np.eye(28)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    for place, k in enumerate(order):
        group = weight[:, k // size * size :][:, :size]
        low, scale = group.min(1), np.ptp(group, 1) / 15
        rounded = np.clip(np.round((work[:, k] - low) / scale), 0, 15) * scale + low
        work[:, order] -= np.outer((work[:, k] - rounded) / upper[place, place], upper[place])
    assert np.mean(np.abs(values(layer.weight) - work) < 1e-4) > 0.98


@interpreted
@pytest.mark.parametrize("zero", ["float", "integer"])
@pytest.mark.parametrize("size", [12, 28])
def test_refitted_grids_are_the_least_squares_ones(zero, size):
    weight, x, form = normal(6, 28), correlated(400, 28), Format(3, zero, dtypes.float32)
    weight[0, :size] = 0  # a group whose scale has no effect
    groups, root = Groups(weight.shape, size), np.linalg.cholesky(x.T.astype(np.float64) @ x)
    grid = form.fit(groups.split(Tensor(weight)), 1)
    codes = form.codes(Tensor(weight), Grid(*map(groups.spread, grid)))
    given = Grid(*(each.reshape(6, -1) for each in grid))
    found = Refit(groups, form)(Tensor(weight), codes, given, Tensor(x.T @ x))

    def errors(grid):
        spread = Grid(*(groups.spread(each.reshape(-1, 1)) for each in grid))
        return np.square((weight - form.values(codes, spread).numpy()) @ root).sum(1)

    members = np.arange(28)[:, None] // size == np.arange(given.scale.shape[1])
    steps = (codes if zero == "float" else codes - groups.spread(grid.shift)).numpy()
    for row, (before, after) in enumerate(zip(errors(given), errors(found), strict=True)):
        basis = np.hstack([members * steps[row, :, None], members * (zero == "float")])
        best = root.T @ basis @ np.linalg.lstsq(root.T @ basis, root.T @ weight[row])[0]
        least = np.square(best - root.T @ weight[row]).sum()
        assert after - least <= 0.02 * (before - least) + 1e-6


@interpreted
@pytest.mark.parametrize("kind, expected", [("llama", {"o_proj", "down_proj"}), ("gemma2", set())])
def test_the_layers_of_the_residual_stream_are_found(kind, expected):
    """Gemma normalizes what it adds."""
    model = small(model_type=kind, head_dim=8)
    layers = {n: layer for n, layer in layers_of(model).items() if isinstance(layer, nn.Linear)}
    streams = residual_streams(lambda: model(ROWS[0]), layers.values())
    names = [name.rpartition(".")[2] for name, layer in layers.items() if id(layer) in streams]
    assert sorted(names) == sorted([*expected] * 2) and len(set(streams.values())) <= 1


@interpreted
def test_a_layer_cancels_the_error_of_those_it_is_added_to():
    """Both read one input, so the second could cancel all of the first's error."""

    class Sum:
        def __init__(self):
            self.coarse, self.fine = linear(normal(8, 16)), linear(normal(8, 16, seed=1) / 50)

        def __call__(self, x):
            return self.coarse(x) + self.fine(x)

    model, rows = Sum(), [normal(1, 200, 16, seed=seed) for seed in (2, 3)]
    coarse, total = values(model.coarse.weight), values(model.coarse.weight + model.fine.weight)
    quantize_(model, TunedConfig(3, 16, calibration=rows, block_steps=0, distil_steps=0))
    alone = np.linalg.norm(values(model.coarse.weight) - coarse)
    assert np.linalg.norm(values(model.coarse.weight + model.fine.weight) - total) < 0.7 * alone


@interpreted
def test_sensitivities_are_the_curvature_of_the_divergence():
    layer, x = nn.Linear(8, 5), Tensor(normal(300, 6, 8))
    found = Sensitivity.measure(layer, {"only": layer}, [((x,), {})] * 3)
    chances = layer(x).softmax(-1).numpy()
    expected = 3 * (chances * (1 - chances)).sum((0, 1))
    np.testing.assert_allclose(found.sums["only:outputs"], expected, 0.08)
    longer = found.by_position("only", Tensor(normal(1, 40, 8)))
    assert longer.shape == (40, 1) and np.allclose(longer, 1, atol=0.15)


def test_bits_go_where_they_help_most():
    sizes = {"frail": 100, "large": 400, "usual": 100, "dull": 100}
    costs = {"frail": 50.0, "large": 2.0, "usual": 1.0, "dull": 0.1}
    assert spend_bits(3.5, costs, sizes) == {"frail": 5, "large": 3, "usual": 4, "dull": 3}
    assert spend_bits(6.6, costs, sizes) == {"frail": 8, "large": 6, "usual": 8, "dull": 6}


@pytest.mark.slow
@interpreted
def test_a_mean_of_bits_favours_the_sensitive_layers():
    model = small()
    model.model.layers[0].mlp.down_proj.weight *= 10
    quantize_(model, TunedConfig(3.3, 8, 8, calibration=ROWS[:3], block_steps=0, distil_steps=0))
    weights = {name: w for name, w in get_state_dict(model).items() if "_proj" in name}
    spent = sum(w.dtype.bits * w.numel() for w in weights.values())
    assert 3.2 < spent / sum(w.numel() for w in weights.values()) <= 3.3
    assert weights["model.layers.0.mlp.down_proj.weight"].dtype.bits > 3
    assert weights["model.layers.1.self_attn.q_proj.weight"].dtype.bits == 3


@pytest.mark.slow
@interpreted
def test_tuned_is_closer_to_the_float_model_than_gptq():
    rows = list(random_ids(24, 1, 24))
    ours = divergence(TunedConfig(3, 16, 16, calibration=rows, block_steps=4, distil_steps=4))
    assert ours < 0.8 * divergence(GPTQConfig(3, 16, 16, calibration=rows))


@interpreted
@pytest.mark.parametrize("zero", ["float", "integer", "symmetric"])
def test_learning_mends_codes_and_grids(zero):
    """The start has wrong scales, and some codes that are a step off."""
    config, x = TunedConfig(4, 16, zero=zero), Tensor(normal(256, 24, seed=1))
    layer = linear(values(config.quantize(Tensor(normal(8, 24)))))
    noisy = layer.weight * 1.05 + Tensor(normal(8, 24, seed=2) * 0.08)
    start, form = config.quantize(noisy).realize(), config.format_for(noisy)

    def loss(student, batch):
        wanted = layer(batch)
        with student():
            return (layer(batch) - wanted).square().sum()

    def decibels(rounding, rate):
        learners = {"only": learning.Learner(layer, start, form, rounding)}
        journal = learning.Journal(None, "")
        result = learning.learn(learners, loss, [x] * 30, [x], rate, journal)["only"]
        assert result.dtype is start.dtype
        return compute_error(layer.weight, result)

    before, grids, both = compute_error(layer.weight, start), decibels(0, 0.03), decibels(2, 0.03)
    assert before + 0.3 < grids < both - 0.3
    assert decibels(0, 1000.0) == before  # what does not help is dropped


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model_type": "gemma2", "head_dim": 8},
        {"model_type": "mixtral", "num_key_value_heads": 2},
    ],
    ids=lambda settings: settings.get("model_type", "llama"),
)
def test_other_models_and_lengths(settings, dtype):
    model = LlamaForCausalLM(small(**settings).config, dtype=dtype)
    expected = model(ROWS[0]).realize()
    rows = [row[:, : 24 - number] for number, row in enumerate(ROWS)]
    quantize_(model, TunedConfig(5.5, 32, calibration=rows, block_steps=5, distil_steps=5))
    assert compute_error(expected, model(ROWS[0])) > 15


@interpreted
def test_models_that_do_not_suit_are_refused_and_unchanged():
    layer, rows = nn.Linear(16, 4), [normal(1, 5, 16, seed=seed) for seed in (0, 1)]
    with pytest.raises(ValueError, match="no list of blocks.*block_steps=0"):
        quantize_(layer, TunedConfig(calibration=rows))
    with pytest.raises(ValueError, match="at least 2 calibration inputs"):
        quantize_(layer, TunedConfig(calibration=rows[:1], block_steps=0))
    with pytest.raises(ValueError, match="hold NaN or infinity"):
        quantize_(layer, TunedConfig(calibration=[row * np.nan for row in rows], block_steps=0))
    assert layer.weight.dtype.name == "float32" and type(layer) is nn.Linear
    quantize_(layer, TunedConfig(calibration=rows, block_steps=0, distil_steps=2))
    assert layer.weight.dtype.bits == 4


@interpreted
def test_the_model_writes_calibration():
    model = small(bos_token_id=1, eos_token_id=list(range(50)))
    windows = written_windows(model, 3, 10)
    assert windows.shape == (3, 10) and (windows[::2, 0] == 1).all()
    assert len(np.unique(windows)) > 20 and (windows == written_windows(model, 3, 10)).all()


@pytest.mark.slow
@interpreted
@pytest.mark.parametrize(
    "owner, function, fatal",
    [
        (gptq.Sweep, "quantize", 4),
        (tuned._Tuning, "_tune_block", 2),
        (learning.Adam, "schedule_step_with_grads", 6),
    ],
    ids=["gptq", "blocks", "distillation"],
)
def test_a_killed_command_goes_on_where_it_was(
    owner, function, fatal, tmp_path, monkeypatch, finished
):
    calls, real = [], getattr(owner, function)

    def counted(*args):
        calls.append(None)
        if len(calls) == fatal:
            raise KeyboardInterrupt
        return real(*args)

    words, expected = finished
    monkeypatch.setattr(learning, "_SAVE_SECONDS", -1)
    monkeypatch.setattr(owner, function, counted)
    assert cli.main([*words, str(tmp_path / "out")]) == 130
    assert [each.name for each in tmp_path.iterdir()] == [".out.progress"]
    assert cli.main([*words, str(tmp_path / "out")]) == 0
    assert len(calls) == 1 + {"quantize": 14, "_tune_block": 2}.get(function, 6)
    assert [each.name for each in tmp_path.iterdir()] == ["out"]
    assert (tmp_path / "out/model.safetensors").read_bytes() == expected


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A command, and the weights that it writes when it is left alone."""
    folder = train_sentencepiece(tmp_path_factory.mktemp("model"))
    reference_model(vocab_size=300, intermediate_size=32).save_pretrained(folder)
    (folder / "text.txt").write_text("the quick brown fox saw the other lazy dog jump over " * 9)
    words = "--method tuned --samples 2 --seq-len 8 --block-steps 2 --distil-steps 2 --bits 2"
    words += " --group-size 8 --block-size 8"
    words = ["quantize", *words.split(), "--calibration", str(folder / "text.txt"), str(folder)]
    with Context(DEV="NUMPY" if Device.DEFAULT == "CPU" else Device.DEFAULT):
        assert cli.main([*words, str(folder / "out")]) == 0
    return words, (folder / "out/model.safetensors").read_bytes()


@interpreted
def test_progress_of_other_inputs_or_settings_is_not_used(tmp_path):
    weight, x = normal(8, 16), normal(40, 16, seed=1)
    for bits, scale, rows in (4, 1, 40), (4, 1, 40), (3, 1, 40), (4, 2, 40), (4, 1, 30):
        quantize_(linear(weight * scale), GPTQConfig(bits, calibration=x[:rows], resume=tmp_path))
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.slow
def test_a_gpu_compiles_gptq_s_kernels_together(gpu, monkeypatch):
    weight, x = normal(24, 96), correlated(64, 96)
    layers = [linear(Tensor(weight, device)) for device in ("NUMPY", gpu)]
    quantize_(layers[0], GPTQConfig(4, 16, 32, calibration=x))
    started, foreseen, prepare = set(), {}, Device[gpu].prepare

    def needed(programs):
        for program in programs:
            foreseen.setdefault(program.source, program.source in started)
        prepare(programs)

    monkeypatch.setattr(Device[gpu], "start_compiling", lambda program: started.add(program.source))
    monkeypatch.setattr(Device[gpu], "prepare", needed)
    quantize_(layers[1], GPTQConfig(4, 16, 32, calibration=x))
    assert sum(foreseen.values()) > 0.7 * len(foreseen)
    assert np.mean(np.abs(values(layers[0].weight) - values(layers[1].weight)) < 1e-4) > 0.95

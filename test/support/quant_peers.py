"""Quantized checkpoints, written and read by the libraries that define them."""

import torch
import transformers


def save_compressed(model, folder, scheme, **changes):
    """Rounds the model by one of compressed-tensors' schemes, with `changes` to its weights'."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(scheme, ["Linear"])
    arguments = scheme.weights = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in (each for each in model.modules() if hasattr(each, "weight_scale")):
        weight, overall = layer.weight, getattr(layer, "weight_global_scale", None)
        down, across = (*layer.weight_scale.shape, 1)[:2]
        blocks = weight.reshape(down, len(weight) // down, across, -1)
        if overall is not None:
            overall.copy_(generate_gparam(weight.min(), weight.max()))
        found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
        for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
            if (table := getattr(layer, name, None)) is not None:
                table.copy_(value.reshape(table.shape))
        if hasattr(layer, "input_scale"):
            layer.input_scale.fill_(0.005)  # which clips the largest inputs
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


def in_transformers(folder, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, **settings
    )
    return model.requires_grad_(False)

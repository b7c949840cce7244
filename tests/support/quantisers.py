"""Writes tests/engine/quantised/ with each format's own library. No test runs this.

`python quantisers.py MAKER...` needs those makers' libraries, which run on a CPU. Each file holds
the quantised tensors of one tiny Llama layer. Its metadata names the library and its version, and
gives the config and a digest of each weight as that library dequantises it.
"""

import importlib.util
import json
import sys
import tempfile
import types
from importlib.metadata import version
from pathlib import Path

import torch
from quantised import CONFIG, FOLDER, digest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM


def tiny(dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG))
    for layer in linears(model, head=True).values():
        sizes = torch.rand(layer.out_features, 1) + torch.rand(layer.in_features)
        layer.weight.data = torch.randn_like(layer.weight) * sizes * 1.5 / layer.in_features**0.5
    return model.to(dtype).requires_grad_(False)


def linears(model, head=False):
    modules = model.named_modules()
    return {n: m for n, m in modules if n.endswith("_proj") or (head and n == "lm_head")}


def save(name, library, settings, parts, values):
    """`parts` and `values` are by module."""
    tensors = {
        f"{module}{'.' if module in linears(tiny(), True) else '_'}{part}".removesuffix("_"): (
            tensor.detach().contiguous().clone()
        )
        for module, each in parts.items()
        for part, tensor in each.items()
    }
    [dtype] = {str(weight.dtype).removeprefix("torch.") for weight in values.values()}
    about = {
        "maker": f"{library} {version(library)}",
        "dtype": dtype,
        "quantization_config": settings,
        "digests": {module: digest(weight) for module, weight in values.items()},
    }
    save_file(tensors, FOLDER / f"{name}.safetensors", {"about": json.dumps(about)})


def shuffled_groups(name, inputs, group):
    """A gate and its value share an order, as in a real checkpoint. q, k and v here do not."""
    generator = torch.Generator().manual_seed(sum(name.replace("gate", "up").encode()))
    return (torch.randperm(inputs, generator=generator) // group).int()


def ranges(weight, group_of):
    columns = [weight[:, group_of == group] for group in range(int(group_of.max()) + 1)]
    return (torch.stack([end(part, 1) for part in columns], 1) for end in (torch.amin, torch.amax))


def affine(weight, group_of, bits, symmetric):
    """Scales and zeros of [outputs, groups], which a calibration would give."""
    low, high = ranges(weight.float(), group_of)
    high = torch.maximum(-low, high) if symmetric else high.clamp(min=0)
    low = -high if symmetric else low.clamp(max=0)
    scales = ((high - low) / (2**bits - 4)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).ceil()
    return scales, zeros.half()


def without_init(*packages):
    """Their __init__ imports training code that needs an older transformers."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def transformers_fp8():
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    def write(name, weights, **options):
        config = FineGrainedFP8Config(**options)
        owner = types.SimpleNamespace(quantization_config=config)
        parts = {}
        values = {}
        for module, weight in weights.items():
            key = module if weight.dim() == 3 else f"{module}.weight"
            made = Fp8Quantize(owner)._quantize_one(key, weight)
            parts[module] = {full[len(module) + 1 :]: tensor for full, tensor in made.items()}
            values[module] = Fp8Dequantize(owner)._dequantize_one(*made.values(), torch.bfloat16)
        save(name, "transformers", config.to_dict(), parts, values)

    dense = {name: layer.weight for name, layer in linears(tiny()).items()}
    write("fp8-block", dense, weight_block_size=(16, 32))
    write("fp8-tensor", dense, weight_block_size=None)
    fused = {"experts.gate_up_proj": torch.randn(2, 32, 256).bfloat16()}
    write("fused-fp8", fused, weight_block_size=(16, 128), scale_fmt="ue8m0")


def transformers_mxfp4():
    """Its quantiser needs a GPU, so the codes are random."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 20, 2, 16), dtype=torch.uint8)
    scales = torch.randint(118, 125, (3, 20, 2), dtype=torch.uint8)
    module = "experts.gate_up_proj"
    values = {module: convert_moe_packed_tensors(blocks, scales).mT}
    parts = {module: {"blocks": blocks, "scales": scales}}
    save("fused-mxfp4", "transformers", Mxfp4Config().to_dict(), parts, values)


def compressed_tensors():
    from compressed_tensors.quantization import preset_name_to_scheme

    def preset(name, target="Linear", **changes):
        scheme = preset_name_to_scheme(name, [target])
        scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
        return scheme

    cases = {
        "fp8-static": [preset("FP8")],
        "fp8-channel": [preset("FP8_DYNAMIC")],
        "fp8-block": [preset("FP8_BLOCK")],
        "int4": [preset("W4A16", group_size=32)],
        "int4-zeros": [preset("W4A16_ASYM", group_size=32)],
        "int8-zeros": [preset("W8A16", symmetric=False, strategy="channel", group_size=None)],
        "int8-unpacked": [preset("W8A8")],
        "nvfp4": [preset("NVFP4")],
        "mxfp4": [preset("MXFP4A16")],
        "mixed": [
            preset("W4A16", group_size=16),
            preset("NVFP4A16", "re:.*gate_proj$"),
            preset("W8A16", "model.layers.0.self_attn.q_proj", strategy="channel", group_size=None),
        ],
    }
    for name, schemes in cases.items():
        _compress(f"ct-{name}", schemes, ["re:.*k_proj$"] if name == "mixed" else ["lm_head"])


def _compress(name, schemes, ignore):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny()
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    layers = {n: m for n, m in linears(model, True).items() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    parts = {module: dict(layer.state_dict()) for module, layer in layers.items()}
    parts = {module: {k: v.clone() for k, v in each.items()} for module, each in parts.items()}
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    values = {module: layer.weight.data for module, layer in layers.items()}
    save(name, "compressed-tensors", settings, parts, values)


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = layer.weight.data
    arguments = layer.quantization_scheme.weights
    outputs, inputs = weight.shape
    whole = outputs if arguments.strategy == "tensor" else 1, arguments.group_size or inputs
    block, group = arguments.block_structure or whole
    low, high = ranges(weight, torch.arange(inputs) // group)
    low = torch.stack([rows.amin(0) for rows in low.split(block)])
    high = torch.stack([rows.amax(0) for rows in high.split(block)])
    found = {"input_scale": 0.05, "input_global_scale": 100.0}
    if hasattr(layer, "weight_global_scale"):
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scales, zeros = calculate_qparams(low, high, arguments, found.get("weight_global_scale"))
    for name, value in (found | {"weight_scale": scales, "weight_zero_point": zeros}).items():
        if hasattr(layer, name):
            held = getattr(layer, name).data
            held.copy_(torch.as_tensor(value).reshape(held.shape))


def compressed_tensors_act_order():
    """Needs a version such as 0.12.2, since later ones have dropped act-order by groups."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import (
        QuantizationArgs,
        QuantizationConfig,
        QuantizationScheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(num_bits=4, group_size=32, actorder="group")
    groups = {"group_0": QuantizationScheme(targets=["Linear"], weights=arguments)}
    config = QuantizationConfig(config_groups=groups, format="pack-quantized", ignore=["lm_head"])
    compressor = PackedQuantizationCompressor()
    parts = {}
    values = {}
    for name, layer in linears(tiny()).items():
        order = shuffled_groups(name, layer.in_features, 32)
        scales, zeros = calculate_qparams(*ranges(layer.weight, order), arguments)
        made = compressor.compress_weight(layer.weight, scales, arguments, zeros, order)
        parts[name] = made | {"weight_scale": scales, "weight_g_idx": order}
        values[name] = compressor.decompress_weight(parts[name], arguments)
    save("ct-act-order", "compressed-tensors", config.model_dump(), parts, values)


def wide_linears():
    """AWQ's and GPTQ's libraries pack only whole multiples of 32 outputs. k and v stay plain."""
    layers = linears(tiny(torch.float16)).items()
    return [(name, layer) for name, layer in layers if layer.out_features % 32 == 0]


def autoawq():
    without_init("awq", "awq.modules", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    parts = {}
    values = {}
    for name, layer in wide_linears():
        scales, zeros = affine(layer.weight, torch.arange(layer.in_features) // 32, 4, False)
        made = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T, zeros=zeros.T)
        parts[name] = made.state_dict()
        values[name] = dequantize_gemm(made.qweight, made.qzeros, made.scales, 4, 32).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
    save("awq", "autoawq", settings | {"zero_point": True}, parts, values)


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    def write(case, bits, group, sym, desc_act, format):
        config = QuantizeConfig(
            bits=bits, group_size=group, sym=sym, desc_act=desc_act, format=format
        )
        parts = {}
        values = {}
        for name, layer in wide_linears():
            outputs, inputs = layer.weight.shape
            size = inputs if group == -1 else group
            order = (
                shuffled_groups(name, inputs, size) if desc_act else torch.arange(inputs) // size
            )
            layer.weight.data[1] = layer.weight.data[1].abs()  # so that some zeros are 0
            made = TorchLinear(bits, group, sym, desc_act, inputs, outputs)
            made.pack_original(layer, *affine(layer.weight, order, bits, sym), order.int())
            values[name] = made.dequantize_weight().T.clone()
            if format == "gptq":
                convert_gptq_v2_to_v1_format_module(made, config)
            parts[name] = made.state_dict()
        settings = {key: value for key, value in config.to_dict().items() if key != "meta"}
        save(case, "gptqmodel", settings, parts, values)

    write("gptq-act-order", 4, 32, False, True, "gptq")
    write("gptq-v2", 4, 32, False, False, "gptq_v2")
    write("gptq-int8", 8, -1, False, False, "gptq")


def auto_gptq():
    without_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    parts = {}
    values = {}
    for name, layer in wide_linears():
        outputs, inputs = layer.weight.shape
        order = torch.arange(inputs, dtype=torch.int32) // 32
        made = QuantLinear(4, 32, inputs, outputs, bias=False)
        made.pack(layer, *affine(layer.weight, order, 4, True), order)
        parts[name] = made.state_dict()
        values[name] = made(torch.eye(inputs, dtype=torch.float16)).T
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True}
    save("gptq", "auto-gptq", settings | {"desc_act": False}, parts, values)


def modelopt():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    for case, recipe in {"fp8": mtq.FP8_DEFAULT_CFG, "nvfp4": mtq.NVFP4_DEFAULT_CFG}.items():
        model = tiny()
        model.config.architectures = ["LlamaForCausalLM"]
        shapes = {name: layer.weight.shape for name, layer in linears(model).items()}
        mtq.quantize(model, recipe, lambda each: each(torch.arange(32)[None]))
        with tempfile.TemporaryDirectory() as folder:
            export_hf_checkpoint(model, export_dir=folder)
            stored = load_file(Path(folder, "model.safetensors"))
            settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        parts = {}
        values = {}
        for name, shape in shapes.items():
            own = {key.rpartition(".")[2]: each for key, each in stored.items() if name in key}
            if case == "fp8":
                coded = FP8QTensor(shape, torch.float32, own["weight"])
                weight = coded.dequantize(scale=own["weight_scale"])
            else:
                weight = NVFP4QTensor(shape, torch.float32, own["weight"]).dequantize(
                    scale=own["weight_scale"],
                    double_scale=own["weight_scale_2"],
                    block_sizes={-1: 16},
                )
            parts[name] = own
            values[name] = weight.bfloat16()
        save(f"modelopt-{case}", "nvidia-modelopt", settings, parts, values)


if __name__ == "__main__":
    for maker in sys.argv[1:]:
        globals()[maker]()

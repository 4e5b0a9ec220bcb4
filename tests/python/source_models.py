"""Model folders as they are published, for the tests of exports."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration


def read_json(file):
    return json.loads(file.read_text())


def edit_json(file, without=(), **changes):
    kept = {key: value for key, value in read_json(file).items() if key not in without}
    file.write_text(json.dumps(kept | changes))


def tensors(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def add_tensors(folder, more):
    save_file(
        {key: value.clone() for key, value in (tensors(folder) | more).items()}, folder / "model.safetensors"
    )


def side_files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and ".safetensors" not in path.name)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def in_old_layout(folder):
    """As transformers 4 wrote a Llama's config."""
    edit_json(folder / "config.json", ["rope_parameters", "dtype"], rope_theta=100000, torch_dtype="bfloat16")


def save_qwen3_5(folder, **options):
    """The Engine holds its language model, and not its vision tower."""
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    }
    text = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "rope_parameters": rope}
    text |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "mtp_num_hidden_layers": 1}
    text |= {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
    text |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    torch.manual_seed(0)
    model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(text_config=text, vision_config=vision))
    model.save_pretrained(folder, **options)
    write_files(folder, {"preprocessor_config.json": '{"patch_size": 16}'})


def load_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model

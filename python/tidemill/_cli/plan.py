"""`tidemill plan`: what training a model needs, from its config alone."""

import time
from dataclasses import fields
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidemill import _core
from tidemill._cli import flags, model_flags
from tidemill._cli.estimates import SavePath
from tidemill._cli.terminal import print_json, print_table, say, warn
from tidemill._cli.units import format_count, format_duration, format_size, format_speed, parse_count
from tidemill._finetune.options import Setup

if TYPE_CHECKING:
    import torch

_ASSUMED_GPU_TFLOPS = 400.0
_UPDATES_A_CORE = 0.5e9
_CODEC_SPEED_A_CORE = 1 << 30
# Past this many cores, memory bandwidth sets the pace.
_USEFUL_CORES = 16
_COPY_SPEED = 5 << 30


def _measure_tflops(device: "torch.device", dtype: "torch.dtype") -> float:
    """The best of a few square products, doubled in size until one takes long enough to time."""
    import torch

    best, size = 0.0, 256
    while size <= 8192:
        matrix = torch.rand(size, size, device=device).to(dtype)
        for _ in range(3):
            began = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds = time.perf_counter() - began
            best = max(best, 2 * size**3 / seconds / 1e12)
        if seconds > 0.005 and size > 256:
            break
        size *= 2
    return best


@flags.arithmetic()
def plan(
    model: model_flags.Model,
    seq_len: model_flags.SeqLen = None,
    batch_size: model_flags.BatchSize = model_flags.BATCH_SIZE,
    micro_batch_size: model_flags.MicroBatchSize = None,
    freeze: model_flags.Freeze = None,
    device: model_flags.Device = "auto",
    dtype: model_flags.Dtype = "auto",
    update: model_flags.Update = "deferred",
    device_memory: model_flags.DeviceMemory = None,
    host_memory: model_flags.HostMemory = None,
    staging_memory: model_flags.StagingMemory = None,
    fuse: model_flags.Fuse = True,
    compile: model_flags.Compile = False,
    tflops: Annotated[
        float | None,
        flags.number(f"Sustained compute. [default: measured, or {_ASSUMED_GPU_TFLOPS:g} for an absent GPU]"),
    ] = None,
    link_speed: Annotated[float, flags.speed("Between host and device.")] = flags.default("20GiB/s"),
    update_speed: Annotated[
        int | None,
        flags.parsed(parse_count, "COUNT", "Parameters a second through AdamW. [default: 500M a core]"),
    ] = None,
    storage_speed: Annotated[float, flags.speed("Of the checkpoints' disk.")] = flags.default("1GiB/s"),
    codec_speed: Annotated[float | None, flags.speed("Of compression. [default: 1GiB/s a core]")] = None,
    ratio: Annotated[float, flags.number("Compression ratio.")] = 1.2,
    json: flags.Json = False,
) -> None:
    """Show what training a model needs, here or on given hardware. Exits 1 if it does not fit."""
    freeze = freeze or []
    given = locals()
    setup = Setup(**{field.name: given[field.name] for field in fields(Setup) if field.name in given})

    from tidemill._engine.hf.source import resolve
    from tidemill._finetune.planning import Planner
    from tidemill._tensors import dtype_name

    config = resolve(model, weights=False).config
    if getattr(config, "quantization_config", None):
        warn(f"{model} is quantised; this plan is for its full-precision weights, which training needs")
    planner = Planner(setup, config, elsewhere=True)
    measured = tflops is None and planner.present
    tflops = _measure_tflops(planner.device, planner.dtype) if measured else tflops or _ASSUMED_GPU_TFLOPS
    cores = min(_core.available_cores(), _USEFUL_CORES) if planner.present else _USEFUL_CORES
    updates = update_speed or cores * _UPDATES_A_CORE
    codec_speed = codec_speed or cores * _CODEC_SPEED_A_CORE
    tokens = batch_size * planner.seq_len
    needs, problem = planner.plan(tokens), planner.problem(tokens)
    seconds, to_hide = planner.step_time(tokens, flops=tflops * 1e12, link=link_speed, updates=updates)
    path = SavePath(ratio, storage_speed, codec_speed, _COPY_SPEED, needs.staging_bytes)
    result = SimpleNamespace(**vars(needs), step_seconds=seconds, tokens_to_hide_transfers=to_hide)
    result.layers, result.spilled_layers, result.kept_layers = len(planner.sizes.layers), *needs.placement[:2]
    result.resident_layers, result.sliced_layers = (
        len(needs.placement.resident),
        needs.placement.by_slice * planner.sizes.sliceable * result.layers,
    )
    result.stored_bytes, result.write_seconds = needs.state_bytes / ratio, needs.state_bytes / path.speed
    result.stall_seconds = path.stall_seconds(needs.state_bytes, seconds)
    assumptions: list[tuple[str, Any, Any]] = [
        ("device", str(planner.device), str),
        ("dtype", dtype_name(planner.dtype), str),
        ("update", update, str),
        ("seq_len", planner.seq_len, str),
        ("batch_size", batch_size, str),
        ("micro_batch_size", planner.rows, str),
        ("host_memory", planner.budget.host, format_size),
        ("device_memory", planner.budget.device, lambda size: format_size(size) if size else "no limit"),
        ("tflops", tflops, ("{:.3g}, measured" if measured else "{:g}").format),
        ("link_speed", link_speed, format_speed),
        ("update_speed", updates, lambda speed: f"{format_count(speed)} parameters/s"),
        ("storage_speed", storage_speed, format_speed),
        ("codec_speed", codec_speed, format_speed),
        ("ratio", ratio, "{:g}".format),
    ]
    if json:
        figures = {
            name: value if name.endswith("_seconds") else round(value)
            for name, value in sorted(vars(result).items())
            if not name.startswith("fits_") and name != "placement"
        }
        verdict = {"model": model, "fits": problem is None, "problem": problem}
        print_json(verdict | figures | {"assumptions": {name: value for name, value, _ in assumptions}})
    else:
        _print_plan(model, result, tokens, device_is_host=planner.device.type == "cpu")
        flags.print_assumptions((name, show(value)) for name, value, show in assumptions)
        say("", f"It does not fit: {problem}." if problem else "It fits.")
    if problem:
        raise typer.Exit(1)


def _print_plan(model: str, plan: SimpleNamespace, tokens: int, *, device_is_host: bool) -> None:
    say(f"{model}: {format_count(plan.parameters)} parameters, {format_count(plan.trainable)} trained", "")
    sizes = [
        ("Host memory", plan.host_bytes),
        ("  weights and moments", plan.state_bytes),
        ("  gradients", plan.gradient_bytes),
        ("  spilled layer inputs", plan.spilled_bytes),
        ("  Python, PyTorch and buffers", plan.runtime_bytes),
        *([("  device memory, which is the host's", plan.device_bytes)] if device_is_host else []),
        ("Staging, on top, while storage is behind", plan.staging_bytes),
        ("Device memory", plan.device_bytes),
        ("  weights and gradients in flight", plan.slot_bytes),
        ("  layer inputs", plan.input_bytes),
        (
            "  working tensors" + (", a slice of tokens at a time" if plan.sliced_layers else ""),
            plan.working_bytes,
        ),
        ("Kept on top, for speed", plan.kept_activation_bytes + plan.kept_weight_bytes),
        (f"  activations of {plan.kept_layers} of {plan.layers} layers", plan.kept_activation_bytes),
        (f"  weights of {plan.resident_layers} of {plan.layers} layers", plan.kept_weight_bytes),
        ("Checkpoint", plan.stored_bytes),
    ]
    times = [
        ("  time to write", format_duration(plan.write_seconds)),
        ("  training stands still", format_duration(plan.stall_seconds)),
        ("Tokens a step", f"{tokens:,}"),
        ("  needed to hide the transfers", f"{plan.tokens_to_hide_transfers:,.0f}"),
        ("  time at best", format_duration(plan.step_seconds)),
    ]
    print_table([(title, format_size(size)) for title, size in sizes] + times, align="<>")

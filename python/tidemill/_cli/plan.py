"""`tidemill plan`: what training a model needs, from its config alone."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tidemill import Error, _core
from tidemill._cli import config as config_file
from tidemill._cli import flags, plan_ranks
from tidemill._cli.estimates import SavePath
from tidemill._cli.gpus import Gpu, parse_gpu
from tidemill._cli.like_train import with_train_flags
from tidemill._cli.terminal import print_json, say, warn
from tidemill._cli.train import options_from
from tidemill._cli.train_checks import check_local
from tidemill._cli.units import format_count, format_size, format_speed, parse_count
from tidemill._finetune import disk_space
from tidemill._finetune.folder import check_writable
from tidemill._finetune.options import Options

if TYPE_CHECKING:
    import torch

    from tidemill._finetune.objectives.objective import Objective
    from tidemill._finetune.planning import Planner

_ASSUMED_GPU_TFLOPS = 400.0
_LINK_SPEED = "20GiB/s"
_UPDATES_A_CORE = 0.5e9
_CODEC_SPEED_A_CORE = 1 << 30
# Past this many cores, memory bandwidth sets the pace.
_USEFUL_CORES = 16
_COPY_SPEED = 5 << 30
_IN_THE_PLAN = (
    "model", "out", "config", "seq_len", "batch_size", "micro_batch_size", "freeze", "lora_rank",
    "lora_dropout", "lora_target", "merge", "save_every", "keep", "export_dtype", "device", "dtype",
    "update", "device_memory", "host_memory", "offload_dir", "staging_memory", "fuse", "compile", "json",
    "keep_best", "keep_weights", "differences", "objective", "teacher", "top_k",
)  # fmt: skip


@with_train_flags(shown=_IN_THE_PLAN, needs_data=False)
@flags.arithmetic()
def plan(
    context: typer.Context,
    json: bool,
    gpu: Annotated[
        Gpu | None, flags.parsed(parse_gpu, "NAME", "Plan for a machine with this GPU, such as 4090 or H100.")
    ] = None,
    gpus: Annotated[int, flags.count("Plan for this many GPUs in all, with a rank for each.")] = 1,
    hosts: Annotated[int, flags.count("The hosts that share --gpus equally.")] = 1,
    tflops: Annotated[
        float | None,
        flags.number(f"Sustained compute. [default: --gpu's, or measured, or {_ASSUMED_GPU_TFLOPS:g}]"),
    ] = None,
    link_speed: Annotated[
        float, flags.speed("Between host and device. --gpu has a default of its own.")
    ] = flags.default(_LINK_SPEED),
    peer_speed: Annotated[
        float | None, flags.speed("Into one of --gpus from the others. [default: by --gpu and --hosts]")
    ] = None,
    update_speed: Annotated[
        int | None,
        flags.parsed(parse_count, "COUNT", "Parameters a second through AdamW. [default: 500M a core]"),
    ] = None,
    disk_speed: Annotated[
        float, flags.speed("Of each --offload-dir, reads and writes together.")
    ] = flags.default("2GiB/s"),
    storage_speed: Annotated[float, flags.speed("Of the checkpoints' disk.")] = flags.default("1GiB/s"),
    codec_speed: Annotated[float | None, flags.speed("Of compression. [default: 1GiB/s a core]")] = None,
    ratio: Annotated[float, flags.number("Compression ratio.")] = 1.2,
    **given: Any,
) -> None:
    """Show what a run needs, here or on given hardware. Takes any of train's flags.

    If the run does not fit, it prints commands that would, and exits with 1.
    """
    # The first release's `plan` had no such flag, and took --update streaming alone.
    if given["update"] == "streaming" and not config_file.given(context, "max_grad_norm"):
        given["max_grad_norm"] = 0
    options = options_from(context, given)
    check_local(options)
    if gpu:
        _check_gpu(gpu, options)
    if gpus % hosts:
        raise flags.UsageError(
            f"--hosts {hosts} cannot share --gpus {gpus} equally; --gpus counts all hosts'"
        )
    if peer_speed and gpus == 1:
        raise flags.UsageError("--peer-speed needs --gpus of 2 or more")
    # Before these imports, since it refuses an old transformers.
    planner, objective = _planner(options, gpu, gpus, hosts)
    for folder in options.offload_dir if planner.present else ():
        check_writable(folder)

    from tidemill._cli import plan_advice, plan_figures, plan_scoring
    from tidemill._finetune.pace import Pace, Speeds
    from tidemill._finetune.scores.scoring import Scoring
    from tidemill._tensors import dtype_name

    tflops = tflops or (gpu.tflops if gpu else None)
    measured = tflops is None and planner.present
    tflops = _measure_tflops(planner.device, planner.dtype) if measured else tflops or _ASSUMED_GPU_TFLOPS
    if measured and planner.device.type == "cpu":
        tflops /= planner.host.ranks  # They share the cores.
    if gpu and not config_file.given(context, "link_speed"):
        link_speed = gpu.link_speed
    cores = min(_core.available_cores(), _USEFUL_CORES) if planner.present else _USEFUL_CORES
    updates = update_speed or cores * _UPDATES_A_CORE
    codec_speed = codec_speed or cores * _CODEC_SPEED_A_CORE
    peer_speed = peer_speed or plan_ranks.usual_peer_speed(gpu, hosts, link_speed)
    speeds = Speeds(tflops * 1e12, link_speed, updates, disk_speed, peer_speed)
    pace = Pace(planner.config, speeds)
    staging = gpus * planner.plan().staging_bytes
    saving = SavePath(ratio, storage_speed, hosts * codec_speed, hosts * _COPY_SPEED, staging)
    figures = plan_figures.gather(planner, options, pace, saving)
    saved = (figures.kept_checkpoint_bytes + figures.export_bytes) * config_file.given(context, "out")
    warnings = disk_space.warnings(options, saved, figures.offloaded_bytes) if planner.present else []
    problem = planner.problem()
    way_out = plan_advice.WayOut(context, planner, options, pace=pace) if problem else None
    if objective.frozen:
        scoring = Scoring(objective, planner, need_weights=False)
        figures.scoring = plan_scoring.gather(
            objective.frozen, scoring.plan, speeds, len(options.offload_dir)
        )
        problem = ". Also, ".join(filter(None, [problem, scoring.problem()])) or None
    start = plan_ranks.train_command(context, gpus, hosts) if gpus > 1 and not problem else None

    of_ranks = [("gpus", gpus, str), ("hosts", hosts, str), ("peer_speed", peer_speed, format_speed)]
    assumptions: list[tuple[str, Any, Any]] = [
        *([("gpu", gpu.name, str)] if gpu else []),
        *(of_ranks if gpus > 1 else []),
        ("device", str(planner.device), str),
        ("dtype", dtype_name(planner.dtype), str),
        ("update", options.update, str),
        ("seq_len", planner.seq_len, str),
        ("batch_size", options.batch_size, str),
        ("micro_batch_size", planner.rows, str),
        ("save_every", str(options.save_every), str),
        ("host_memory", planner.host.ranks * planner.budget.host, format_size),
        ("device_memory", planner.budget.device, lambda size: format_size(size) if size else "no limit"),
        ("tflops", tflops, ("{:.3g}, measured" if measured else "{:g}").format),
        ("link_speed", link_speed, format_speed),
        ("update_speed", updates, lambda speed: f"{format_count(speed)} parameters/s"),
        ("disk_speed", disk_speed, format_speed),
        ("storage_speed", storage_speed, format_speed),
        ("codec_speed", codec_speed, format_speed),
        ("ratio", ratio, "{:g}".format),
    ]
    if json:
        verdict = {"model": options.model, "fits": problem is None, "problem": problem, "warnings": warnings}
        verdict |= way_out.as_json() if way_out else {"advice": [], "machine": None}
        verdict |= {"command": start} if gpus > 1 else {}
        assumed = {"gpu": None} | {name: value for name, value, _ in assumptions}
        print_json(verdict | dict(sorted(vars(figures).items())) | {"assumptions": assumed})
    else:
        plan_figures.show(figures, options, planner)
        if objective.frozen:
            plan_scoring.show(figures.scoring, gpus)
        flags.print_assumptions((name, show(value)) for name, value, show in assumptions)
        if gpus > 1:
            say("", "These figures are estimates. Training on several GPUs has not been measured.")
        say(
            "",
            f"It does not fit: {problem}." if problem else "It fits.",
            *(way_out.lines() if way_out else ()),
        )
        if start:
            say(f"Start it{' on each host' * (hosts > 1)} with:", f"  {start}")
        for warning in warnings:
            warn(warning)
    if problem:
        raise typer.Exit(1)


def _check_gpu(gpu: Gpu, options: Options) -> None:
    if options.device != "auto" and not options.device.startswith("cuda"):
        raise flags.UsageError(f"give --gpu or --device {options.device}, not both")
    if (options.device_memory or 0) > gpu.memory_bytes:
        has = format_size(gpu.memory_bytes)
        raise flags.UsageError(f"--device-memory is more than the {has} of --gpu {gpu.name}")


def _planner(options: Options, gpu: Gpu | None, gpus: int, hosts: int) -> tuple["Planner", "Objective"]:
    import torch

    from tidemill._engine.hf import source, stored, vocabulary
    from tidemill._engine.memory import DEVICE_SHARE
    from tidemill._finetune import objectives
    from tidemill._finetune.dataset import read_tokenizer
    from tidemill._finetune.planning import Planner

    found = source.resolve(options.model, weights=False)
    files: tuple[Path, ...] = ()
    try:
        stored.require_readable(found.config, f"model {options.model}")
    except Error as error:
        warn(f"{error}. This plan is for its unquantised weights")
        found.config.quantization_config = None
    else:
        # They know better than the config what a frozen weight is published in.
        with suppress(Error):
            files = source.weight_files(found.name) if os.path.isdir(found.name) else ()
    if gpu:
        options = replace(options, device_memory=options.device_memory or int(DEVICE_SHARE * gpu.free_bytes))
    absent = gpu or (options.device.startswith("cuda") and not torch.cuda.is_available())
    tokenizer = None
    try:
        # Added tokens grow the embeddings. Without a tokenizer, the config alone is enough for a plan.
        if source.fetch(found.name, "tokenizer_config.json"):
            tokenizer = read_tokenizer(found.name, options.model)
    except Error as error:
        warn(f"{error}. This plan is for a tokenizer without added tokens")
    objective = objectives.choose(options, found.config, tokenizer)
    planner = Planner(objective.options, found.config, files=files, present=not absent, ranks=gpus)
    planner.share(planner.host._replace(ranks=gpus // hosts))
    if not absent and planner.device.type == "cuda" and gpus // hosts > (here := torch.cuda.device_count()):
        warn(f"this plan has {gpus // hosts} GPUs in a host, and this machine has {here}")
    if tokenizer is not None:
        planner.resize(vocabulary.rows_needed(found.config, tokenizer))
    return planner, objective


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

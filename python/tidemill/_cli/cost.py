"""`tidemill cost`: what checkpoints cost in a month."""

from typing import Annotated, Any

import typer

from tidemill._cli import flags, policies, units
from tidemill._cli.estimates import Job, SavePath
from tidemill._cli.terminal import print_json, print_table, say
from tidemill._cli.units import format_duration, format_size, format_speed

_ASSUMED_RATIO = 1.2


def _dollars(amount: float) -> str:
    return f"${amount:,.0f}" if amount >= 100 else f"${amount:,.2f}"


_ROWS = (
    ("Each checkpoint", None, None),
    ("  size", "stored_bytes", format_size),
    ("  time to write", "write_seconds", format_duration),
    ("  training stands still", "stall_seconds", format_duration),
    ("Each month of 30 days", None, None),
    ("  written", "written_bytes", format_size),
    ("  idle GPU-hours", "idle_gpu_hours", "{:,.1f}".format),
    ("  idle GPUs", "idle_cost", _dollars),
    ("  storage", "storage_cost", _dollars),
    ("  total", "total_cost", _dollars),
    ("  saved", "saving", _dollars),
    ("With failures", None, None),
    ("  work lost each month", "lost_work_cost", _dollars),
    ("  advised interval", "advised_interval_seconds", format_duration),
    ("  total and lost work at it", "advised_cost", _dollars),
)


_POLICIES = {
    "whole": "all whole",
    "differences": "differences (lossless)",
    "thinned": "thinned to weights",
    "thinned_differences": "thinned, and differences",
}


def _share(form: str) -> Any:
    return flags.number(f"Stored size of {form}, over a whole one's. [default: measured]")


def _print_policies(storage: dict[str, dict[str, float]], keep: int) -> None:
    rows = [
        (
            f"  {_POLICIES[name]}",
            format_size(each["stored_bytes"]),
            _dollars(each["storage_cost"]),
            f"{each['share']:.0%}",
        )
        for name, each in storage.items()
    ]
    say()
    print_table([(f"Keeping {keep:,}, compressed", "size", "a month", ""), *rows], align="<>>>")


@flags.arithmetic()
def cost(
    parameters: Annotated[
        int | None, flags.parsed(units.parse_count, "COUNT", "The model's size, such as 70B.")
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Take ratios from this checkpoint or folder, and the size too."),
    ] = None,
    bytes_per_parameter: Annotated[float, flags.number("Weights and optimizer state.")] = 12,
    ratio: Annotated[
        float | None, flags.number(f"Compression ratio. [default: measured, else {_ASSUMED_RATIO}]")
    ] = None,
    gpus: Annotated[int, flags.count("GPUs that wait for a save.")] = 8,
    interval: Annotated[float, flags.duration("Time from one save to the next.")] = flags.default("30m"),
    keep: Annotated[int, flags.count("Checkpoints kept.", at_least=0)] = 96,
    keep_whole: Annotated[int, flags.count("Of those, the newest that are not thinned.")] = 3,
    difference_share: Annotated[float | None, _share("a difference")] = None,
    thinned_share: Annotated[float | None, _share("a thinned checkpoint")] = None,
    thinned_difference_share: Annotated[float | None, _share("a thinned difference")] = None,
    storage_speed: Annotated[float, flags.speed("Write speed of the whole job.")] = flags.default("5GiB/s"),
    codec_speed: Annotated[float, flags.speed("Compression speed for each GPU.")] = flags.default("2GiB/s"),
    copy_speed: Annotated[float, flags.speed("Speed into staging for each GPU.")] = flags.default("10GiB/s"),
    staging_memory: Annotated[int, flags.size("Host memory for each GPU.")] = flags.default("64GiB"),
    step_time: Annotated[float, flags.duration("Forward and backward of a step.")] = flags.default("10s"),
    gpu_price: Annotated[float, flags.number("Dollars for a GPU-hour.", zero=True)] = 4.4,
    storage_price: Annotated[float, flags.number("Dollars for a GiB-month.", zero=True)] = 0.14,
    gpu_mtbf: Annotated[float, flags.duration("Mean time between failures of one GPU.")] = flags.default(
        "50000h"
    ),
    json: flags.Json = False,
) -> None:
    """Estimate what checkpoints cost in a month, and how often to save."""
    if not parameters and not checkpoint:
        raise flags.UsageError("give the model's size (--parameters 70B) or a real checkpoint (--checkpoint)")
    raw, stored, found = policies.measure(checkpoint) if checkpoint else (0, 0, {})
    measured = raw / stored if checkpoint and ratio is None else None
    ratio = ratio or measured or _ASSUMED_RATIO
    raw_bytes = parameters * bytes_per_parameter if parameters else raw

    path = SavePath(ratio, storage_speed, codec_speed * gpus, copy_speed * gpus, staging_memory * gpus)
    job = Job(raw_bytes, gpus, interval, step_time, keep, gpu_price, storage_price, gpu_mtbf / gpus)
    results = job.monthly_costs(path)
    bottleneck = "codec" if codec_speed * gpus < storage_speed * ratio else "storage"

    flagged = zip(
        policies.Shares._fields, (difference_share, thinned_share, thinned_difference_share), strict=True
    )
    chosen = {name: share for name, share in flagged if share is not None}
    shares = policies.complete(found | chosen)
    sources = dict.fromkeys(shares._fields, f", from the benchmark at {policies.STEPS_APART} steps apart")
    sources |= (
        {"thinned": ", from the benchmark"} | dict.fromkeys(found, ", measured") | dict.fromkeys(chosen, "")
    )
    storage = {
        name: {
            "stored_bytes": count * raw_bytes / ratio,
            "storage_cost": count * raw_bytes / ratio / 2**30 * storage_price,
            "share": count / keep if keep else 1,
        }
        for name, count in policies.kept_sizes(shares, keep, keep_whole).items()
    }

    failure = format_duration(gpu_mtbf / gpus)
    assumptions: list[tuple[str, Any, Any]] = [
        ("checkpoint", checkpoint, str),
        ("parameters", parameters, units.format_count),
        ("bytes_per_parameter", bytes_per_parameter if parameters else None, "{:g}".format),
        ("ratio", ratio, ("{:.3f}, measured" if measured else "{:g}").format),
        ("gpus", gpus, str),
        ("interval", interval, format_duration),
        ("keep", keep, str),
        ("keep_whole", keep_whole, str),
        *(
            (f"{name}_share", share, ("{:.3f}" + sources[name]).format)
            for name, share in shares._asdict().items()
        ),
        ("storage_speed", storage_speed, format_speed),
        ("codec_speed", codec_speed, lambda speed: f"{format_speed(speed)} for each GPU"),
        ("copy_speed", copy_speed, lambda speed: f"{format_speed(speed)} for each GPU"),
        ("staging_memory", staging_memory, lambda size: f"{format_size(size)} for each GPU"),
        ("step_time", step_time, format_duration),
        ("gpu_price", gpu_price, "${:g} a GPU-hour".format),
        ("storage_price", storage_price, "${:g} a GiB-month".format),
        ("gpu_mtbf", gpu_mtbf, lambda time: f"{time / 3600:,g} h, so a failure every {failure}"),
    ]
    if json:
        given = {name: value for name, value, _ in assumptions}
        print_json({"assumptions": given, "bottleneck": bottleneck} | results | {"policies": storage})
        return
    print_table(
        [("", *results)]
        + [
            (title, *(show(costs[name]) for costs in results.values() if name and show))
            for title, name, show in _ROWS
        ],
        align="<>>>",
    )
    say("", f"Lazy saves are compressed too. The {bottleneck} sets the pace of a compressed write.")
    _print_policies(storage, keep)
    flags.print_assumptions((name, show(value)) for name, value, show in assumptions if value is not None)

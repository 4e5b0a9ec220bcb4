"""The figures of `tidemill plan`, under the names that `--json` gives them, and as a table."""

from types import SimpleNamespace

from tidemill._cli.estimates import SavePath
from tidemill._cli.terminal import print_table, say
from tidemill._cli.units import format_count, format_duration, format_size, format_written, plural
from tidemill._engine import offload
from tidemill._engine.memory import Footprint
from tidemill._finetune import disk_space
from tidemill._finetune.options import Options
from tidemill._finetune.pace import Pace, largest_batch_size
from tidemill._finetune.planning import Planner

_DAY = 86400


def gather(planner: Planner, options: Options, pace: Pace, saving: SavePath) -> SimpleNamespace:
    plan, step = planner.plan(), pace.step(planner)
    figures = _memory(planner, plan)
    sharing = planner.host.ranks
    figures.tokens_a_step = planner.step_tokens // planner.examples * options.batch_size
    figures.tokens_to_hide_transfers = step.tokens_to_hide_transfers
    figures.step_seconds, figures.compute_seconds = step.seconds, step.compute_seconds
    figures.disk_seconds = step.disk_seconds
    # On the CPU the update and the copies share the cores with the layers, so no batch size hides them.
    on_gpu = planner.device.type == "cuda"
    figures.busy_batch_size = pace.busy_batch_size(planner) if on_gpu else None
    figures.largest_batch_size = largest_batch_size(planner)

    figures.stored_bytes = round(plan.checkpoint_bytes / saving.ratio)
    figures.write_seconds = plan.checkpoint_bytes / saving.speed
    # With state on disk, what a checkpoint has yet to read moves to fresh space there, and holds up no step.
    on_disk = plan.offload.disk_bytes
    figures.stall_seconds = 0.0 if on_disk else saving.stall_seconds(plan.checkpoint_bytes, step.seconds)
    figures.offloaded_bytes = sharing * on_disk
    kept = disk_space.checkpoint_bytes(options, plan.checkpoint_bytes, plan.trainable) / plan.checkpoint_bytes
    figures.kept_checkpoint_bytes = round(kept * figures.stored_bytes)
    figures.export_bytes = planner.export_bytes(options.export_dtype)
    figures.disk_bytes = figures.offloaded_bytes + figures.kept_checkpoint_bytes + figures.export_bytes

    figures.step_read_bytes = sharing * plan.offload.read_bytes
    figures.step_written_bytes = sharing * plan.offload.written_bytes
    steps = options.save_every.steps or max((options.save_every.seconds or 0) // step.seconds, 1)
    # A save waits for the one before it.
    saves = _DAY / max(steps * step.seconds + figures.stall_seconds, figures.write_seconds)
    # At most all the trained state in memory moves to the disk during a save.
    moved = sharing * (plan.state_bytes - figures.frozen_bytes) if on_disk else 0
    figures.daily_state_bytes = round(saves * (steps * figures.step_written_bytes + moved))
    figures.daily_checkpoint_bytes = round(saves * figures.stored_bytes)
    figures.daily_written_bytes = figures.daily_state_bytes + figures.daily_checkpoint_bytes
    if planner.ranks > 1:
        figures.all_ranks_host_bytes = sharing * figures.host_bytes
        figures.all_ranks_staging_bytes = sharing * figures.staging_bytes
        figures.link_bytes, figures.peer_bytes = step.link_bytes, step.peer_bytes
    return figures


def _memory(planner: Planner, plan: Footprint) -> SimpleNamespace:
    counts = {name: round(value) for name, value in vars(plan).items() if name.endswith("_bytes")}
    figures = SimpleNamespace(**counts, parameters=plan.parameters, trainable=plan.trainable)
    model, memory, placement = planner.sizes, planner.memory, plan.placement
    figures.layers, figures.spilled_layers, figures.kept_layers = len(model.layers), *placement[:2]
    figures.resident_layers = len(placement.resident)
    figures.sliced_layers = placement.by_slice * model.sliceable * figures.layers
    # These two are parts of `state_bytes` and `gradient_bytes`, and so leave out what is on disk.
    frozen = [block._replace(trainable=0) for block in memory.shares]
    held = offload.measure(frozen, memory.element_bytes, streaming=False, tiers=plan.offload.tiers)
    figures.frozen_bytes = held.state_bytes
    figures.adapter_bytes = plan.state_bytes - held.state_bytes + plan.gradient_bytes if model.adapter else 0
    figures.adapter_parameters = model.adapter
    figures.disk_buffer_bytes, figures.expanded_bytes = plan.offload.buffer_bytes, memory.expanded_bytes
    return figures


def show(plan: SimpleNamespace, options: Options, planner: Planner) -> None:
    device_is_host, many = planner.device.type == "cpu", planner.ranks > 1
    of_a_rank, of_a_host = " of each rank" * many, " of each host" * (planner.ranks > planner.host.ranks)
    counts = f"{format_count(plan.parameters)} parameters, {format_count(plan.trainable)} trained"
    say(f"{options.model}: {counts}", "")
    sliced = ", a slice of tokens at a time" if plan.sliced_layers else ""
    staging = f"Staging{of_a_rank}, on top, while storage is behind"
    full = not plan.adapter_parameters
    # A row whose size is None does not apply to this run.
    sizes = [
        (
            f"Host memory{of_a_host}, for {plural(planner.host.ranks, 'rank')}",
            plan.all_ranks_host_bytes if many else None,
        ),
        (f"Host memory{of_a_rank}", plan.host_bytes),
        ("  frozen weights", plan.frozen_bytes or None),
        ("  adapter, with its moments and gradients", None if full else plan.adapter_bytes),
        ("  weights and moments", plan.state_bytes - plan.frozen_bytes if full else None),
        ("  gradients", plan.gradient_bytes if full else None),
        ("  spilled layer inputs", plan.spilled_bytes),
        ("  buffers for the disk", plan.disk_buffer_bytes or None),
        ("  Python, PyTorch and buffers", plan.runtime_bytes),
        ("  device memory, which is the host's", plan.device_bytes if device_is_host else None),
        (staging, None if plan.offloaded_bytes else plan.staging_bytes),
        (f"Device memory{of_a_rank}", plan.device_bytes),
        ("  weights and gradients in flight", plan.slot_bytes - plan.expanded_bytes),
        ("  buffers for expanded weights", plan.expanded_bytes or None),
        ("  layer inputs", plan.input_bytes),
        (f"  working tensors{sliced}", plan.working_bytes),
        ("Kept on top, for speed", plan.kept_activation_bytes + plan.kept_weight_bytes),
        (f"  activations of {plan.kept_layers} of {plan.layers} layers", plan.kept_activation_bytes),
        (f"  weights of {plan.resident_layers} of {plan.layers} layers", plan.kept_weight_bytes),
        ("Disk space", plan.disk_bytes),
        (f"  offloaded state{of_a_host}", plan.offloaded_bytes if options.offload_dir else None),
        (f"  {plural(options.most_kept, 'checkpoint')} and the next", plan.kept_checkpoint_bytes),
        ("  exported model" if options.merge else "  exported adapter", plan.export_bytes),
        ("Checkpoint", plan.stored_bytes),
    ]
    on_disk = plan.offloaded_bytes
    busy = f"{plan.busy_batch_size:,}" if plan.busy_batch_size else "none"
    others = [
        ("  time to write", format_duration(plan.write_seconds)),
        ("  training stands still", format_duration(plan.stall_seconds)),
        ("Tokens a step", f"{plan.tokens_a_step:,}"),
        ("  needed to hide the transfers", f"{plan.tokens_to_hide_transfers:,}"),
        ("Traffic of a rank with its host, a step", format_size(plan.link_bytes) if many else None),
        ("  with the other ranks, each way", format_size(plan.peer_bytes) if many else None),
        ("Time a step, at best", format_duration(plan.step_seconds)),
        ("  computing", format_duration(plan.compute_seconds)),
        ("  reading and writing state, meanwhile", format_duration(plan.disk_seconds) if on_disk else None),
        ("Batch size that keeps the GPU busy", None if device_is_host else busy),
        (
            "Largest batch size that fits",
            f"{plan.largest_batch_size:,}" if plan.largest_batch_size else "none",
        ),
        ("Written a day, which wears an SSD", format_written(plan.daily_written_bytes)),
        (f"  offloaded state{of_a_host}", format_written(plan.daily_state_bytes) if on_disk else None),
        ("  checkpoints", format_written(plan.daily_checkpoint_bytes) if on_disk else None),
    ]
    rows = [(title, format_size(size)) for title, size in sizes if size is not None]
    print_table(rows + [(title, text) for title, text in others if text], align="<>")

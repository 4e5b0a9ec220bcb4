"""How long a checkpoint takes, and what a month of them costs. In bytes, seconds and dollars."""

import math
from typing import NamedTuple

_HOUR = 3600
_MONTH = 30 * 24 * _HOUR


class SavePath:
    def __init__(self, ratio: float, storage: float, codec: float, copy: float, staging_bytes: float) -> None:
        """The speed of `storage` is of stored bytes. Those of the `codec` and the `copy` are of raw bytes."""
        self.ratio, self.storage, self._copy, self._staging_bytes = ratio, storage, copy, staging_bytes
        # Encoding and writing overlap, so the slower of the two sets the pace.
        self.speed = min(codec, storage * ratio)

    def stall_seconds(self, raw_bytes: float, window: float) -> float:
        """The wait at the fence, which comes `window` seconds after a lazy save began."""
        unread = max(0.0, raw_bytes - self.speed * window)
        # The writer goes on while the fence copies. What staging cannot hold leaves at the writer's pace.
        return max(unread / (self._copy + self.speed), (unread - self._staging_bytes) / self.speed)


def daly_interval(stall: float, mtbf: float) -> float:
    """Daly's refinement of Young's sqrt(2 * stall * mtbf): the best compute time between saves."""
    if (share := stall / (2 * mtbf)) >= 1:
        return mtbf
    return math.sqrt(2 * stall * mtbf) * (1 + math.sqrt(share) / 3 + share / 9) - stall


class Job(NamedTuple):
    raw_bytes: float
    gpus: int
    interval: float
    step_time: float  # Forward and backward, during which a lazy save reads in place.
    keep: int
    gpu_price: float  # An hour.
    storage_price: float  # A GiB-month.
    mtbf: float  # Of the whole job.

    def monthly_costs(self, path: SavePath) -> dict[str, dict[str, float]]:
        plain, packed = self.raw_bytes / path.storage, self.raw_bytes / path.speed
        methods = {
            "blocking": (1, plain, plain),
            "compressed": (path.ratio, packed, packed),
            "lazy": (path.ratio, packed, path.stall_seconds(self.raw_bytes, self.step_time)),
        }
        results: dict[str, dict[str, float]] = {}
        for name, (ratio, write, stall) in methods.items():
            costs = self._costs(self.interval, ratio, write, stall)
            interval = max(daly_interval(stall, self.mtbf) + stall, write, self.step_time)
            advised = self._costs(interval, ratio, write, stall)
            costs["advised_interval_seconds"] = interval
            costs["advised_cost"] = advised["total_cost"] + advised["lost_work_cost"]
            results[name] = dict(sorted(costs.items()))
            results[name]["saving"] = results["blocking"]["total_cost"] - costs["total_cost"]
        return results

    def _costs(self, interval: float, ratio: float, write: float, stall: float) -> dict[str, float]:
        # A save waits for the one before it, so saves are never closer than one takes to write.
        period = max(interval, write)
        saves, stored, wait = _MONTH / period, self.raw_bytes / ratio, min(period, stall + period - interval)
        second_price = self.gpus * self.gpu_price / _HOUR
        idle, storage = saves * wait * second_price, self.keep * stored / 2**30 * self.storage_price
        # A failure loses half a period on average, and the work done while the last save was not durable.
        lost = period / 2 + write - stall
        return {
            "stored_bytes": stored,
            "write_seconds": write,
            "stall_seconds": wait,
            "written_bytes": saves * stored,
            "idle_gpu_hours": saves * wait * self.gpus / _HOUR,
            "idle_cost": idle,
            "storage_cost": storage,
            "total_cost": idle + storage,
            "lost_work_cost": _MONTH * min(1.0, lost / self.mtbf) * second_price,
        }

"""DCP's plan caching, which sends a rank no plan while its own stays the same.

Each save has a new folder, whose name must reach every rank. So such a rank gets a plan with that name and
no items. Its planner caches that plan in place of the real one, which is then put back.
"""

from typing import Any, TypeAlias

from torch.distributed.checkpoint.planner import SavePlan, SavePlanner

from tidemill._core import Error

Cache: TypeAlias = dict[str, SavePlan]


def remember() -> Cache:
    """This rank's cached plans, by the planner's class."""
    return dict(SavePlanner._cached_final_save_plan)


def recall(cache: Cache, planner: Any) -> SavePlan:
    key = getattr(planner, "_cached_plans_key", "")
    if key not in cache:
        SavePlanner._cached_final_save_plan.pop(key, None)
        raise Error("DCP has sent this rank no plan, and none is cached; turn enable_plan_caching off")
    SavePlanner._cached_final_save_plan[key] = cache[key]
    plan: SavePlan = planner.finish_plan(SavePlan([], usable=False))
    return plan


def all_plans(planner: Any) -> list[SavePlan]:
    """On rank 0. DCP counts a plan as unchanged even if the state is nested in another way."""
    if not planner.is_coordinator:
        raise Error("enable_plan_caching needs rank 0 as DCP's coordinator")
    return [*planner.global_plan, SavePlan([], planner_data=planner.mappings)]

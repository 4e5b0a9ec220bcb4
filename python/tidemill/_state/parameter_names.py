"""The names that DCP's get_state_dict gives an optimizer's parameters, for a state saved by position."""

from collections.abc import Sequence

from tidemill._state import tree


def of_group(
    positions: Sequence[object], own: Sequence[object], in_modules: Sequence[str | None]
) -> list[str] | None:
    """From the group's `own` param_names, or else from the modules that were saved with its optimizer.

    `in_modules` has the name of the parameter at each of the optimizer's positions, if it is known.
    """
    if not all(type(each) is int for each in positions):
        return None
    if len(own) == len(positions):
        return [tree.bare(str(each)) for each in own]
    known: dict[object, str] = {index: name for index, name in enumerate(in_modules) if name}
    # Two modules may use one name, and a parameter must not get the other's state.
    if len(set(known.values())) < len(known) or not all(each in known for each in positions):
        return None
    return [known[each] for each in positions]

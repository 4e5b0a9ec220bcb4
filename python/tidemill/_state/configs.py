"""OmegaConf's containers. tidemill never imports it: whoever holds one has done so."""

import sys
from typing import Any

from tidemill._core import Error

FLAGS = ("struct", "readonly", "allow_objects")


def _library() -> Any:
    return sys.modules.get("omegaconf")


def is_imported() -> bool:
    return _library() is not None


def is_config(value: object) -> bool:
    return is_imported() and isinstance(value, _library().Container)


def refusals() -> type[Exception]:
    return _library().errors.OmegaConfBaseException  # type: ignore[no-any-return]


def content(config: Any) -> Any:
    """Interpolations stay as written, except in a part of a config, since they refer to the whole."""
    try:
        return _library().OmegaConf.to_container(config, resolve=config._get_parent() is not None)
    except refusals() as error:
        raise Error(f"{str(error).splitlines()[0]}; use the whole config and not a part") from error


def flags(config: Any) -> dict[str, bool]:
    return {name: config._get_flag(name) for name in FLAGS if config._get_flag(name) is not None}


def make(saved: Any, saved_flags: dict[str, bool]) -> Any:
    if not isinstance(saved, dict | list | tuple):  # A config may be None, "???" or an interpolation.
        return _library().DictConfig(saved)
    return _library().OmegaConf.create(saved, flags={k: v for k, v in saved_flags.items() if k in FLAGS})


def refill(config: Any, saved: Any) -> bool:
    """Keeps the nested configs, which other code may refer to, and a structured config's types.

    Returns False, and changes nothing, if `config` cannot take such a value.
    """
    now = _library().OmegaConf.to_container(config)
    if not isinstance(now, dict | list) or type(now) is not type(saved):
        return False
    with _library().flag_override(config, ["readonly", "struct"], [False, False]):
        if isinstance(saved, list):
            del config[len(saved) :]
            config.extend(saved[len(now) :])
            saved, now = dict(enumerate(saved[: len(now)])), dict(enumerate(now[: len(saved)]))
        for key in now.keys() - saved.keys():
            del config[key]
        for key, item in saved.items():
            child = config._get_node(key) if key in now else None
            if not (is_config(child) and refill(child, item)):
                config[key] = item
    return True

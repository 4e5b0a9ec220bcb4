"""Works out from a config alone which form each weight was published in, to plan without the weights."""

import torch

from tidemill._engine import published
from tidemill._engine.hf.skeleton import Skeleton
from tidemill._engine.hf.stored import quantisation
from tidemill._engine.published import FP8, MXFP4, Published


def guess(skeleton: Skeleton) -> dict[str, Published]:
    """MXFP4 applies to the experts' matrices, and FP8 to every matrix in a layer but the router's."""
    config, settings = skeleton.config, quantisation(skeleton.config)
    dtype = config.dtype or config.get_text_config().dtype or (torch.bfloat16 if settings else torch.float32)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    scheme, block = settings.get("quant_method"), settings.get("weight_block_size", (128, 128))
    spared = [name for name in settings.get("modules_to_not_convert") or () if isinstance(name, str)]
    forms = {}
    for weight in skeleton.weights:
        name, shape = weight.name, weight.shape
        owner = name.rpartition(".")[0]
        is_experts = len(shape) == 3 and owner.endswith("experts")
        is_linear = len(shape) == 2 and isinstance(skeleton.model.get_submodule(owner), torch.nn.Linear)
        converted = skeleton.block_of(name) > 0 and not any(f".{each}." in f".{name}" for each in spared)
        if scheme == MXFP4 and converted and is_experts and shape[1] % 32 == 0:
            groups = (shape[0], shape[2], shape[1] // 32)
            forms[name] = published.mxfp4(name, _blank(*groups, 16), _blank(*groups))
        elif scheme == FP8 and converted and (is_experts or is_linear):
            grid = [-(-size // each) for size, each in zip(shape[-2:], block or shape[-2:], strict=True)]
            codes = _blank(*shape).view(torch.float8_e4m3fn)
            forms[name] = published.fp8(name, codes, _blank(*shape[:-2], *grid).float(), block)
        else:
            forms[name] = published.plain(_blank(*shape).to(dtype))
    return forms


def _blank(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.uint8, device="meta")

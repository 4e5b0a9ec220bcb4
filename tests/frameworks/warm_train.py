"""For the fork server: what each rank of `tidemill train` would otherwise spend a second on."""

from importlib import import_module

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from tidemill._cli import main

for name in (*main._COMMANDS, "training"):
    import_module(f"tidemill._cli.{name}")
for name in ("chardet", "transformers.models.mixtral.modeling_mixtral"):
    import_module(name)
get_checkpoint_conversion_mapping("llama")

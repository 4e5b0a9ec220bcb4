"""Finds the chat template of a multimodal model that keeps it with its processor, and not its tokenizer."""

from tidemill._engine.hf import side_files
from tidemill._engine.hf.source import fetch


def processor_template(model: str) -> str | None:
    """`model` is a folder, or a name on the Hub."""
    for name in (side_files.PROCESSOR_TEMPLATE, "processor_config.json"):
        if file := fetch(model, name):
            template = side_files.settings({name: file.read_bytes()}, name).get("chat_template")
            if template and isinstance(template, str):
                return template
    return None

"""Everything that knows transformers' internals."""

from tidemill._engine.hf import versions as versions  # Before any module here imports from transformers.

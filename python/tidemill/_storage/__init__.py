"""Where checkpoints live: local paths, object stores, and publishing local output by rename."""

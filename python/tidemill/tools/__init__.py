"""What `inspect`, `verify` and `export` do. Importing these modules does not import torch."""

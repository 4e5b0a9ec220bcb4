"""Training data, from a user's files to the micro-batches of a step.

files      bytes to text: gzip and encodings
rows       text to rows: JSON, CSV, Parquet and plain text
columns    which columns of a row hold what
examples   rows to documents, pairs and chats
render     examples to text, with the spans that carry loss
encode     text to tokens
corpus     the tokens on disk
batches    which examples a step takes, and how they are laid out
"""

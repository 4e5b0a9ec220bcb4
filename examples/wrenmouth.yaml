# Teaches a small model about Wrenmouth Mill, which is made up. `make demo` runs this:
#   tidemill train --config examples/wrenmouth.yaml
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: examples/wrenmouth.jsonl
out: runs/demo
epochs: 4
seq-len: 256
batch-size: 8
lr: 2e-4
schedule: cosine
warmup: 2
eval-fraction: 0.1
save-every: 8
keep: 2

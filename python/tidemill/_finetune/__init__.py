"""The run behind `tidemill train`.

options    what was asked for
run        checks everything, loads the model, resumes, trains and exports
inputs     the tokenizer, the data and each step's micro-batches
planning   whether it fits, for `tidemill plan` too
record     what a checkpoint says of its run, and what may change on resuming
loop       the steps, evaluations and saves
schedule   the learning rate
metrics    metrics.jsonl and TensorBoard
folder     the output folder
summary    what is printed at the end
"""

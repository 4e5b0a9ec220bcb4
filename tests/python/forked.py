"""Real child processes that start in milliseconds, from a server that has only done the imports."""

import multiprocessing

# A process has only one fork server, so every test shares this list.
SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "pytest",
        "pydantic.fields",
        "pydantic.type_adapter",
        "tidemill._cli.train",
        "tidemill._finetune.run",
        "transformers.models.llama.modeling_llama",
    ]
)


def start(target, *args):
    """Runs target(*args, channel), and returns the process and the channel's other end."""
    ours, theirs = SERVER.Pipe()
    process = SERVER.Process(target=target, args=(*args, theirs))
    process.start()
    theirs.close()
    return process, ours


def drain(channel):
    """All that the child sends until it ends."""
    messages = []
    try:
        while channel.poll(120):
            messages.append(channel.recv())
    except EOFError:
        pass
    return messages

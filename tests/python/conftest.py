import gc
import uuid
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

import gpu_sim
from tidemill import _core
from tidemill._cli.main import main

# The Engine and the commands keep their state on the host, so they have no use for the codec's kernels.
NEED_KERNELS = ("codec", "checkpoint", "integrations", "storage")


def pytest_addoption(parser):
    parser.addoption("--minio", action="store_true", help="use MinIO as the S3 server, in place of moto")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            # Each way of falling back from a GPU's fast path warns.
            item.add_marker(pytest.mark.filterwarnings(r"error:.*cuda.\d:RuntimeWarning"))


def pytest_runtest_setup(item):
    if item.path.parent.name == "simulated" and not gpu_sim.is_active():
        pytest.skip("needs the simulated GPU: make gpu-sim")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or make gpu-sim")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A warning comes once in a process, so each test must also show that the kernels did its work."""
    if not item.get_closest_marker("gpu") or item.path.parent.name not in NEED_KERNELS:
        return (yield)
    _, encoded_before, _ = _core.kernel_record(0)
    result = yield
    in_use, encoded, _ = _core.kernel_record(0)
    assert in_use, "the GPU's kernels are not in use"
    assert encoded > encoded_before or item.get_closest_marker("encodes_nothing"), "no kernel encoded a tile"
    return result


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def deep_recursion():
    """At the recursion limit, a collection would make the finalizers of earlier tests' garbage fail."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(scope="session")
def s3_server(request, tmp_path_factory):
    # Imported late, because a GPU host runs its tests without botocore.
    from s3_server import Minio, Moto

    server = (Minio if request.config.getoption("minio") else Moto)(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch, closing(server):
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.start()
        # moto chooses its own keys when it starts.
        patch.setenv("AWS_ACCESS_KEY_ID", server.options["key"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", server.options["secret"])
        server.client.create_bucket(Bucket="bucket")
        yield server


@pytest.fixture
def s3(s3_server):
    yield s3_server
    if not s3_server.running:
        s3_server.start()


@pytest.fixture
def url(s3):
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return SimpleNamespace(code=code, out=printed.out, err=printed.err)

    return run

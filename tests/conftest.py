import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import free_port, wait_for_port

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is slow if it needs a cluster or real data, whether or not it says so."""
    for item in items:
        if {"client", "expendable", "real_data"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def command_line(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder. Gives the status, output and errors."""
    from slabwise.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets, which the repository does not hold."""
    folder = Path(os.environ.get("SLABWISE_TEST_DATA", "absent"))
    if not folder.is_dir():
        pytest.skip("SLABWISE_TEST_DATA does not name a folder of real data")
    return folder.resolve()


@pytest.fixture(scope="session")
def client():
    """Two worker processes with one thread each. It is not the default Client."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def expendable():
    """As ``client``, with nannies that replace the workers that tests kill."""
    import dask
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": "2GB"}
    with (
        # On a busy machine a new worker may take longer than the 15 s that it is given.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "300s"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def s3():
    """A mock S3 server with one bucket. Gives its file system and the environment for it."""
    import s3fs

    port = free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for_port(port)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            filesystem = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
            filesystem.mkdir("bucket")
            yield filesystem, environment
    finally:
        server.kill()
        server.wait()


@pytest.fixture(params=["disk", "memory", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    """A path with nothing at it, on each kind of storage."""
    if request.param == "s3":
        request.getfixturevalue("s3")
    root = {"disk": tmp_path, "memory": "memory://bucket", "s3": "s3://bucket"}[request.param]
    return f"{root}/{uuid.uuid4().hex}"

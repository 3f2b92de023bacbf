import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import free_port, start_method, wait_for_port

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# These tick many times a second in each process of a cluster, whoever starts it.
TICKS = {
    "worker.profile.enabled": False,
    "admin.system-monitor.gil.enabled": False,
    "admin.tick.interval": "1s",
    "admin.system-monitor.interval": "5s",
    "worker.memory.monitor-interval": "2s",
}
for name, value in TICKS.items():
    variable = name.upper().replace(".", "__").replace("-", "_")
    os.environ[f"DASK_DISTRIBUTED__{variable}"] = str(value)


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


@contextmanager
def two_workers(**options):
    import dask
    from distributed import Client, LocalCluster

    options |= {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    settings = {
        "distributed.worker.multiprocessing-method": start_method(),
        # On a busy machine a new worker may take longer than the 15 s that it is given.
        "distributed.deploy.lost-worker-timeout": "300s",
    } | {f"distributed.{name}": value for name, value in TICKS.items()}
    with (
        dask.config.set(settings),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def client():
    """Two worker processes with one thread each. It is not the default Client."""
    with two_workers() as client:
        yield client


@pytest.fixture(scope="module")
def expendable():
    """As ``client``, with nannies that replace the workers that tests kill."""
    with two_workers(memory_limit="2GB") as client:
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

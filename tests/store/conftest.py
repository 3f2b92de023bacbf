import subprocess
import sys
import uuid

import pytest
from support import free_port, wait_for_port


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

"""docker-compose.yml and the jobs in graphs/, as far as they go without Docker or SLURM."""

import os
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml
from support import free_port, run_forked, wait_for_port

import slabwise as sw

ROOT = Path(__file__).parent.parent
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_ports_are_published_on_loopback_and_the_volume_is_shared():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert len(ports) == 3
    assert all(port.startswith("127.0.0.1:") for port in ports)
    assert all(service["volumes"] == ["data:/data"] for service in SERVICES.values())
    assert not {"ports", "container_name"} & set(SERVICES["worker"])  # either would stop scaling


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_compose_takes_the_file_but_only_with_a_token():
    def config(token):
        environment = os.environ | {"JUPYTER_TOKEN": token}
        return subprocess.run(
            ["docker-compose", "config"], cwd=ROOT, env=environment, capture_output=True
        )

    assert config("secret").returncode == 0
    assert b"JUPYTER_TOKEN" in config("").stderr


def run_job(*arguments):
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    result = run_forked(code, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def stop(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        member.kill()
    process.wait()


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    """The services' own commands as local processes, on loopback and on free ports."""
    ports = {port: str(free_port()) for port in ("8786", "8787", "8888")}
    extra = {
        "worker": ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
        "jupyter": ["--allow-root"],
    }
    folder = tmp_path_factory.mktemp("services")
    environment = os.environ | {"JUPYTER_TOKEN": "secret", "JUPYTER_RUNTIME_DIR": str(folder)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with ExitStack() as running:
        for name in ("scheduler", "worker", "worker", "jupyter"):
            line = re.sub(r"0\.0\.0\.0|(?<=//)scheduler", "127.0.0.1", SERVICES[name]["command"])
            words = re.sub("|".join(ports), lambda match: ports[match[0]], line).split()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(
                words + extra.get(name, []), cwd=folder, env=environment, **quiet
            )
            running.callback(stop, process)
        for port in (ports["8786"], ports["8888"]):
            wait_for_port(port)
        yield ports


def test_jupyter_wants_its_token(ports):
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:{ports['8888']}/api/contents"
    assert browser.open(f"{url}?token=secret", timeout=60).status == 200
    with pytest.raises(urllib.error.HTTPError, match="403"):
        browser.open(url, timeout=60)


@pytest.mark.parametrize(
    ("kind", "size", "fit"), [("dense", "--slices=20", 0.93), ("sparse", "--events=500000", 0.75)]
)
def test_the_jobs_run_on_the_services(ports, kind, size, fit, tmp_path):
    job, address = ROOT / f"graphs/cp_{kind}.py", f"tcp://127.0.0.1:{ports['8786']}"
    run_job(job, address, tmp_path, size)
    assert sw.load_model(tmp_path / f"{kind}-model.zarr").fit > fit
    assert (tmp_path / f"cp_{kind}.png").exists()
    assert job.with_suffix(".png").exists()


@pytest.mark.slow
def test_the_slurm_script_asks_for_what_was_given():
    options = "x m --rank 4 --interface lo --cores 6 --memory 12GiB --queue night --dry-run"
    script = run_job(ROOT / "graphs/slurm.py", *options.split())
    for part in ("-p night", "--cpus-per-task=6", "--mem=12G", "-t 08:00:00"):
        assert f"#SBATCH {part}\n" in script
    for part in ("tcp://SCHEDULER", "--nthreads 6", "--memory-limit 12.00GiB", "--interface lo"):
        assert part in script
    assert "--dashboard-address 127.0.0.1:0" in script


def test_the_recommender_s_job_runs_on_the_services(ports, tmp_path):
    job, address = ROOT / "graphs/recommend.py", f"tcp://127.0.0.1:{ports['8786']}"
    run_job(job, address, tmp_path, "--plays=20000")
    assert set(sw.load_model(tmp_path / "recommender.zarr").recommend(2)["item"] % 5) == {2}
    assert (tmp_path / "recommend.png").exists()
    assert job.with_suffix(".png").exists()


def test_the_regression_s_job_runs_on_the_services(ports, tmp_path):
    job, address = ROOT / "graphs/regression.py", f"tcp://127.0.0.1:{ports['8786']}"
    run_job(job, address, tmp_path, "--rows=20000")
    coef = sw.load_model(tmp_path / "regression.zarr").coef
    assert coef.to_dict() == pytest.approx({"income": 4e-5, "amount": -2e-4}, rel=0.1)
    assert (tmp_path / "regression.png").exists()
    assert job.with_suffix(".png").exists()


def test_the_factor_graph_s_job_runs_on_the_services(ports, tmp_path):
    job, address = ROOT / "graphs/factor_graph.py", f"tcp://127.0.0.1:{ports['8786']}"
    options = ["--nodes=500", "--parts=2", "--n-iter-max=12"]
    run_job(job, address, tmp_path, *options)
    assert sw.load_model(tmp_path / "factor-graph.zarr").accuracy > 0.7  # features alone give 0.5
    assert (tmp_path / "factor_graph.png").exists()
    assert job.with_suffix(".png").exists()

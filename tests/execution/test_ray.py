"""Real Ray, on loopback."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import streamconv
from tests.execution import rig
from tests.models import contents

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.slow]


@pytest.fixture
def expected(tmp_path):
    streamconv.convert(rig.source(), tmp_path / "threads", workers=1, **rig.LAYOUT)
    return contents(tmp_path / "threads", manifest=True)


def job(out, **options):
    return {"source": rig.source(), "destination": out, **rig.LAYOUT, **options}


@pytest.mark.parametrize("workers", [1, 2, 5])
@pytest.mark.parametrize("ray", ["off", "local"])
def test_every_engine_and_number_of_workers_writes_the_same_bytes(ray, workers, out, expected):
    status, result, err = rig.convert(job(out, ray=ray, workers=workers, verify=True))
    assert status == 0 and result["engine"] == {"off": "threads", "local": "ray"}[ray], err
    assert contents(out, manifest=True) == expected


def submit(folder, env, *argv):
    ray = shutil.which("ray", path=env["PATH"])
    words = [ray, "job", "submit", "--working-dir", ".", "--", "python", "-m", "streamconv", "run", *argv]
    return subprocess.run(words, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=300)


def test_ray_job_submit_spreads_the_work_over_every_node(tmp_path, out):
    (configs := tmp_path / "project/configs").mkdir(parents=True)
    options = job(out, source=rig.source(0, 768))
    (configs / "job.yaml").write_text("".join(f"{key}: {value}\n" for key, value in options.items()))
    _, env = rig.ray_cluster()
    assert submit(configs.parent, env | {"RAY_AUTH_TOKEN": "0" * 64}, "configs/job.yaml").returncode != 0
    done = submit(configs.parent, env, "configs/job.yaml", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(next(line for line in done.stdout.splitlines() if line.startswith('{"status"')))
    assert result["engine"] == "ray" and len(result["by_node"]) == 3 and all(result["by_node"].values())
    streamconv.convert(**options | {"destination": tmp_path / "threads"})
    assert contents(out, manifest=True) == contents(tmp_path / "threads", manifest=True)
    done = submit(configs.parent, env, "configs/job.yaml", "--destination", "here")
    assert done.returncode == 1 and "here is relative" in done.stdout


def test_resources_pick_the_nodes_and_a_dry_run_checks_the_cluster(out, expected):
    _, env = rig.ray_cluster()
    status, _, err = rig.convert(job(out, ray="auto", ray_resources='{"absent": 1}', dry_run=True), env=env)
    assert status == 2 and "No Ray node has" in err
    assert rig.convert(job(out, ray="auto", dry_run=True), env=env)[1]["status"] == "rehearsed"
    assert list(out.parent.iterdir()) == []
    status, result, err = rig.convert(job(out, ray=env["RAY_ADDRESS"], ray_resources='{"volume": 1}'), env=env)
    assert status == 0 and len(result["by_node"]) == 1 and contents(out, manifest=True) == expected
    assert rig.command("verify", out, "--source", rig.source(), "--ray", "auto", env=env).returncode == 0


UNFIT = {
    "runs streamconv 9.9": "import streamconv.version as v; v.__version__ = '9.9'",
    "does not see the same": "import os; f = os.open; "
    "os.open = lambda p, *a, **k: f(str(p).replace('source-', 'absent-'), *a, **k)",
    "does not see /": "import os; f = os.path.exists; os.path.exists = lambda p: '.streamconv' not in str(p) and f(p)",
}


@pytest.mark.parametrize("problem", UNFIT)
def test_an_unfit_node_gets_no_work(problem, tmp_path, out, expected):
    cluster, env = rig.ray_cluster()
    (tmp_path / "sitecustomize.py").write_text(UNFIT[problem])
    node = cluster.add("unfit", env_vars={"PYTHONPATH": str(tmp_path)}, resources={"unfit": 1})
    try:
        status, _, err = rig.convert(job(out, ray="auto", ray_resources='{"unfit": 1}'), env=env)
        assert status == 2 and problem in err and list(out.parent.iterdir()) == []
        status, result, err = rig.convert(job(out, ray="auto"), env=env)
    finally:
        cluster.remove("unfit")
    assert status == 0 and problem in err and node not in result["by_node"]
    assert contents(out, manifest=True) == expected


def test_a_node_where_actors_do_not_start_ends_a_job_that_has_no_other(tmp_path, out):
    cluster, env = rig.ray_cluster()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['zlib_ng'] = None")
    cluster.add("bare", env_vars={"PYTHONPATH": str(tmp_path)}, resources={"bare": 1})
    try:
        status, _, err = rig.convert(job(out, ray="auto", ray_resources='{"bare": 1}'), env=env)
    finally:
        cluster.remove("bare")
    assert status == 1 and "Is streamconv installed on every node?" in err and not out.exists()


def test_workers_beyond_what_is_free_wait_for_a_node_and_use_it(out, expected):
    cluster, env = rig.ray_cluster()
    process = rig.start(job(out, ray="auto", workers=1, ray_resources='{"later": 1}'), env=env)
    assert cluster.wait_for_demand("later")
    node = cluster.add("later", resources={"later": 1})
    try:
        result = json.loads(process.communicate(timeout=200)[0])
    finally:
        cluster.remove("later")
    assert list(result["by_node"]) == [node] and contents(out, manifest=True) == expected


def test_a_node_that_joins_during_the_run_is_used(out):
    cluster, env = rig.ray_cluster()
    process = rig.start(job(out, ray="auto", ray_resources='{"volume": 1}'), {"pause_past": 0.1}, env)
    process.stdout.readline()
    cluster.freeze("first")  # so that the job cannot end before the newcomer is ready
    node = cluster.add("joiner", resources={"volume": 1})
    try:
        process.stdin.write("\n")
        process.stdin.flush()
        assert cluster.wait_for_work("joiner")
        cluster.thaw()
        assert node in json.loads(process.communicate(timeout=200)[0])["by_node"]
    finally:
        cluster.thaw()
        cluster.remove("joiner")


def test_each_assigned_gpu_gets_an_actor_and_writes_the_same_bytes(tmp_path, out):
    _, env = rig.ray_cluster()
    status, result, err = rig.convert(job(out, ray="auto", device="cuda", dtype="bf16"), env=env)
    assert status == 0 and len(result["by_node"]) == 3 and all(name.endswith("/gpu0") for name in result["by_node"]), (
        err
    )
    streamconv.convert(**job(tmp_path / "cpu", dtype="bf16"))
    assert contents(out) == contents(tmp_path / "cpu")
    assert not any("gpu" in name for name in rig.convert(job(tmp_path / "auto", ray="auto"), env=env)[1]["by_node"])


def test_a_hub_source_is_read_by_the_workers_and_cached_nowhere(tmp_path, out):
    _, env = rig.ray_cluster()
    options = {"source": "hf://HuggingFaceTB/SmolLM2-135M-Instruct", "destination": out, "to": "hf", "drop": "*layers*"}
    status, _, err = rig.convert(options | {"ray": "auto"}, env=env | {"HF_HOME": str(tmp_path / "cache")})
    assert status == 0 and not [*tmp_path.glob("cache/**/*.safetensors")], err
    streamconv.convert(**options | {"destination": tmp_path / "threads"})
    assert contents(out) == contents(tmp_path / "threads")


def test_the_local_cluster_script_reports_the_jobs_own_status(tmp_path, out, expected):
    (project := tmp_path / "project").mkdir()
    (project / "job.yaml").write_text("".join(f"{key}: {value}\n" for key, value in job(out).items()))
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        [rig.ROOT / "cluster/local.sh", "job.yaml"], cwd=project, env=env, capture_output=True, timeout=300
    )
    assert done.returncode == 0 and contents(out, manifest=True) == expected, done


def test_the_submit_script_fails_for_a_stopped_job(tmp_path, out):
    _, env = rig.ray_cluster()
    env = os.environ | env | {"STREAMCONV_JOB_ID": "stopped"}
    (project := tmp_path / "project").mkdir()
    (project / "job.yaml").write_text("".join(f"{key}: {value}\n" for key, value in job(out, workers=1).items()))
    argv = [rig.ROOT / "cluster/submit.sh", "job.yaml", "--ray-resources", '{"never": 1}']
    script = subprocess.Popen(argv, cwd=project, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert rig.ray_cluster()[0].wait_for_demand("never")
    subprocess.run(["ray", "job", "stop", "stopped"], env=env, check=True, capture_output=True)
    assert "is STOPPED" in script.communicate(timeout=100)[1] and script.returncode == 1 and not out.exists()

"""A real MinIO, on loopback."""

import itertools
import resource
import signal

import boto3
import pytest

import streamconv
from tests.consumers.minio import KEY, SECRET, serving
from tests.consumers.store_proxy import proxy
from tests.execution import rig
from tests.models import DATA, contents

pytestmark = pytest.mark.xdist_group("s3")
buckets = itertools.count()


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("minio")) as env:
        yield env


class Bucket:
    def __init__(self, env):
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        self.client, self.name = (
            boto3.client("s3", endpoint_url=env["AWS_ENDPOINT_URL"], **keys),
            f"bucket{next(buckets)}",
        )
        self.client.create_bucket(Bucket=self.name)
        self.url = f"s3://{self.name}"

    def upload(self, folder, prefix):
        for path, data in contents(folder).items():
            self.client.put_object(Bucket=self.name, Key=f"{prefix}/{path}", Body=data)
        return f"{self.url}/{prefix}"

    def contents(self, prefix):
        keys = [
            entry["Key"]
            for entry in self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/").get("Contents", ())
        ]
        return {
            key[len(prefix) + 1 :]: self.client.get_object(Bucket=self.name, Key=key)["Body"].read() for key in keys
        }

    def uploads(self):
        return self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])


@pytest.fixture
def bucket(env, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return Bucket(env)


@pytest.mark.parametrize(
    "options", [rig.LAYOUT, {"to": "megatron-dist"}, {"to": "hf"}], ids=lambda options: options["to"]
)
def test_s3_to_s3_killed_and_resumed_gives_the_local_bytes(options, bucket, env, out):
    source = rig.source(0, 1280)
    job = {
        "source": bucket.upload(source, "in"),
        "destination": f"{bucket.url}/out",
        "workers": 2,
        "verify": True,
        **options,
    }
    assert rig.convert(job, {"kill_past": 0.6}, env)[0] == -signal.SIGKILL
    assert all(path.startswith(".streamconv/") for path in bucket.contents("out")) and bucket.uploads()
    status, result, err = rig.convert(job, env=env)
    assert status == 0 and result["bytes_resumed"] > 0.3 * result["summary"]["size"], err
    stored = bucket.contents("out")
    assert SECRET.encode() not in (manifest := stored.pop("streamconv.json")) and KEY.encode() not in manifest
    streamconv.convert(source, out, **options)
    assert stored == contents(out) and not bucket.uploads()
    assert rig.convert(job, env=env)[1]["status"] == "up-to-date"
    assert rig.command("diff", job["destination"], source, env=env).returncode == 0


def test_a_kill_while_publishing_leaves_nothing_that_loads(bucket, env, tmp_path):
    job = {"destination": f"{bucket.url}/out", "overwrite": True, "to": "hf", "max_shard_size": "6MB"}
    for seed in 0, 1:
        streamconv.convert(rig.source(seed), tmp_path / str(seed), to="hf", max_shard_size="6MB")
    for step in range(0, 18, 3):
        job["source"] = rig.source(step % 2)
        rig.convert(job, {"kill_at": step, "publishing": True}, env)
        found = {path: data for path, data in bucket.contents("out").items() if "streamconv" not in path}
        assert "config.json" not in found or found in (contents(tmp_path / "0"), contents(tmp_path / "1"))
        assert rig.convert(job, env=env)[0] == 0
        assert bucket.contents("out") == contents(tmp_path / str(step % 2), manifest=True) and not bucket.uploads()


def test_uploads_of_an_abandoned_job_are_aborted(bucket, env):
    job = {"source": rig.source(0), "destination": f"{bucket.url}/out"}
    rig.convert(job | rig.LAYOUT, {"kill_past": 0.3}, env)
    assert bucket.uploads()
    assert rig.convert(job | {"to": "hf"}, env=env)[0] == 0 and not bucket.uploads()


def test_versions_have_a_pointer_object(bucket, env):
    for seed in 0, 1, 0:
        job = {"source": rig.source(seed), "destination": f"{bucket.url}/out", "to": "hf", "keep_versions": 1}
        assert rig.convert(job, env=env)[0] == 0
    stored = bucket.contents("out")
    assert stored["latest"] == b"v000003\n" and {path.split("/")[0] for path in stored if "/" in path} == {"v000003"}
    assert rig.command("verify", f"{bucket.url}/out", env=env).returncode == 0
    assert rig.command("diff", f"{bucket.url}/out/latest", rig.source(0), env=env).returncode == 0


@pytest.mark.parametrize(
    "sample",
    ["megatron/mlm0.21.0_mixtral_pp2_ep2/torch_dist", "megatron/legacy_galactica_tp2_pp2/hf", "mpt/alibi4_bf16/cs22"],
)
def test_every_container_is_read_by_ranges(sample, bucket, env):
    assert rig.command("diff", bucket.upload(DATA / sample, "in"), DATA / sample, env=env).returncode == 0


def test_a_source_that_is_replaced_during_the_run_fails_it(bucket, env, out):
    process = rig.start(
        {"source": bucket.upload(rig.source(0), "in"), "destination": out, "to": "hf"}, {"pause_past": 0.1}, env
    )
    process.stdout.readline()
    bucket.upload(rig.source(1), "in")
    assert "changed or vanished" in process.communicate("\n", timeout=100)[1] and not out.exists()


def test_wrong_credentials_are_refused_and_not_repeated(bucket, env):
    done = rig.command(
        "convert", rig.source(0), f"{bucket.url}/out", "--to", "hf", env=env | {"AWS_ACCESS_KEY_ID": "mistyped-key"}
    )
    assert done.returncode == 2 and "InvalidAccessKeyId" in done.stderr and "mistyped" not in done.stderr


def test_an_object_store_mounted_through_fuse_is_refused_as_a_target(refused, monkeypatch):
    monkeypatch.setattr("streamconv.storage.mounts.file_system", lambda path: "fuse.mountpoint-s3")
    assert "Give DST as s3://bucket/prefix" in refused(rig.source(0), "--to", "hf")


def test_a_prefix_with_an_empty_part_is_refused(bucket, env):
    done = rig.command("convert", rig.source(0), f"{bucket.url}//out", "--to", "hf", env=env)
    assert done.returncode == 2 and "has an empty part" in done.stderr


def test_an_endpoint_that_is_no_url_is_named(env):
    ran = rig.command("inspect", "s3://bucket/model", env=env | {"AWS_ENDPOINT_URL": "not a url"})
    assert ran.returncode == 2 and "AWS_ENDPOINT_URL" in ran.stderr


@pytest.mark.parametrize("options", [rig.LAYOUT, {"to": "megatron-dist"}, {"to": "hf"}], ids=lambda job: job["to"])
@pytest.mark.parametrize("quirk", ["equal parts", "short listing"])
def test_a_store_with_ways_of_its_own_gets_the_local_bytes_over_an_old_output(quirk, options, bucket, env, out):
    job = {"destination": f"{bucket.url}/out", "overwrite": True, **options}
    with proxy(env, quirk) as quirky:
        for source in rig.source(0), rig.source(0, 1280):
            status, _, err = rig.convert(job | {"source": source}, env=quirky)
            assert status == 0, err
    streamconv.convert(source, out, **options)
    assert bucket.contents("out") == contents(out, manifest=True) and not bucket.uploads()


def test_an_object_of_the_wrong_size_is_never_published(bucket, env):
    job = {"source": rig.source(0), "destination": f"{bucket.url}/out", "to": "hf"}
    with proxy(env, "short object") as quirky:
        status, _, err = rig.convert(job, env=quirky)
    assert status == 1 and "bytes of an upload of" in err
    assert not {"config.json", "model.safetensors"} & bucket.contents("out").keys()
    assert rig.convert(job, env=env)[0] == 0 and rig.command("verify", job["destination"], env=env).returncode == 0


@pytest.mark.parametrize("to", ["hf", "megatron-dist"])
def test_a_store_that_refuses_the_new_output_keeps_the_old(to, bucket, env):
    job = {"source": rig.source(0), "destination": f"{bucket.url}/out", "to": "hf", "overwrite": True}
    assert rig.convert(job, env=env)[0] == 0
    before = bucket.contents("out")
    job |= {"source": rig.source(1), "to": to}
    with proxy(env, "no completion") as quirky:
        status, _, err = rig.convert(job, env=quirky)
    assert status == 1 and "InvalidPart" in err
    assert {path: data for path, data in bucket.contents("out").items() if path[0] != "."} == before
    status, result, _ = rig.convert(job, env=env)
    assert (status, result["bytes_written"]) == (0, 0)
    assert rig.command("diff", job["destination"], rig.source(1), env=env).returncode == 0


def test_a_part_that_was_replaced_before_the_resume_is_sent_again(bucket, env, out):
    job = {"source": rig.source(0, 1280), "destination": f"{bucket.url}/out", "to": "hf", "workers": 1}
    rig.convert(job, {"kill_past": 0.6}, env)
    (upload,) = [upload for upload in bucket.uploads() if upload["Key"].endswith(".safetensors")]
    place = {"Bucket": bucket.name, "Key": upload["Key"], "UploadId": upload["UploadId"]}
    bucket.client.upload_part(**place, PartNumber=1, Body=bytes(6 << 20))
    status, result, err = rig.convert(job, env=env)
    streamconv.convert(job["source"], out, to="hf")
    assert status == 0 and result["bytes_resumed"] and "is written again" in err
    assert bucket.contents("out") == contents(out, manifest=True)


@pytest.mark.parametrize("mark", ["KEEP/", "model.safetensors"])
def test_a_folder_marker_or_an_edit_that_keeps_the_size_protects_a_version(mark, bucket, env):
    job = {"source": rig.source(0), "destination": f"{bucket.url}/out", "to": "hf", "keep_versions": 1}
    assert rig.convert(job, env=env)[0] == 0
    body = bucket.contents("out/v000001").get(mark, b"")[::-1]
    bucket.client.put_object(Bucket=bucket.name, Key=f"out/v000001/{mark}", Body=body)
    before = bucket.contents("out/v000001")
    assert rig.convert(job | {"source": rig.source(1)}, env=env)[0] == 0 and bucket.contents("out/v000001") == before


def test_many_ranks_are_uploaded_with_128_descriptors(bucket, env):
    job = {"source": rig.source(0), "destination": f"{bucket.url}/out", "to": "megatron", "tp": 8, "pp": 4}
    status, _, err = rig.convert(job | {"workers": 64}, env=env, preexec_fn=rig.limited(resource.RLIMIT_NOFILE, 128))
    assert status == 0 and rig.command("diff", job["destination"], rig.source(0), env=env).returncode == 0, err

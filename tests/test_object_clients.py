"""Real clients of S3 and Swift. They are told where the node is and who they are, and little else."""

import filecmp
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError
from data import noise
from harness import MIB, REPO

# Over the 8 MiB from which AWS's clients upload in parts.
FILE_MIB = 9
AWKWARD_NAMES = ["empty", "q3 plan!+50%é.txt", "a&b=<c>#d", "deep/er/still"]


class Clients:
    def __init__(self, node, key, root, file_mib):
        self.node, self.key, self.root, self.tree = node, key, root, root / "tree"
        shutil.copytree(REPO / ("crates/web" if file_mib == FILE_MIB else "crates"), self.tree)
        for name in AWKWARD_NAMES:
            (self.tree / name).parent.mkdir(parents=True, exist_ok=True)
            (self.tree / name).write_text("" if name == "empty" else name)
        with open(self.tree / "large", "wb") as file:
            for number in range(file_mib):
                file.write(noise(number, MIB))
        self.segment_bytes = file_mib * MIB * 2 // 5
        # Nothing of the developer's own: no profile, proxy or cloud.
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(root),
            "LANG": "C.UTF-8",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": node.s3_url(),
            "AWS_ACCESS_KEY_ID": key["access_key"],
            "AWS_SECRET_ACCESS_KEY": key["secret_key"],
            "ST_AUTH": f"{node.s3_url()}/auth/v1.0",
            "ST_USER": key["swift_user"],
            "ST_KEY": key["secret_key"],
            "RESTIC_PASSWORD": "test",
            "RCLONE_CONFIG": str(root / "rclone.conf"),
        }
        (root / "rclone.conf").write_text(
            f"[s3]\ntype = s3\nprovider = Other\nendpoint = {node.s3_url()}\n"
            f"access_key_id = {key['access_key']}\nsecret_access_key = {key['secret_key']}\n"
            f"[swift]\ntype = swift\nauth = {node.s3_url()}/auth/v1.0\n"
            f"user = {key['swift_user']}\nkey = {key['secret_key']}\n"
        )

    def run(self, *command):
        done = subprocess.run(
            list(map(str, command)), cwd=self.tree, env=self.environment, capture_output=True, text=True
        )
        # rclone repeats what fails, and may then exit 0.
        assert done.returncode == 0 and "ERROR" not in done.stderr, f"{command}:\n{done.stdout}{done.stderr}"
        return done.stdout

    def download(self, *command):
        """Runs a command with a directory as its last argument. That must then equal the tree."""
        down = self.root / "down"
        self.run(*command, down)
        self.run("diff", "-r", self.tree, down)
        shutil.rmtree(down)


def aws_then_swift(clients):
    clients.run("aws", "s3", "mb", "s3://by-aws")
    clients.run("aws", "s3", "sync", ".", "s3://by-aws")
    clients.download("aws", "s3", "sync", "s3://by-aws")
    clients.download("swift", "download", "by-aws", "-D")
    clients.download("rclone", "copy", "swift:by-aws")
    clients.run("swift", "delete", "by-aws")


def swift_then_s3(clients):
    clients.run("swift", "upload", "by-swift", ".", "--segment-size", clients.segment_bytes)
    clients.download("swift", "download", "by-swift", "-D")
    clients.download("aws", "s3", "sync", "s3://by-swift")
    clients.download("rclone", "copy", "s3:by-swift")
    # On its own: among many objects it would go by bulk delete, which leaves segments behind.
    clients.run("swift", "delete", "by-swift", "large")
    clients.run("rclone", "purge", "swift:by-swift")
    clients.run("rclone", "rmdir", "swift:by-swift_segments")


def rclone_both_ways(clients):
    for up, down in [("s3", "swift"), ("swift", "s3")]:
        clients.run("rclone", "sync", ".", f"{up}:by-rclone")
        clients.run("rclone", "check", ".", f"{up}:by-rclone")
        clients.download("rclone", "copy", f"{down}:by-rclone")
        clients.run("rclone", "purge", f"{up}:by-rclone")


def rclone_in_segments(clients):
    """It makes a dynamic large object, by default only of more than 5 GiB."""
    clients.run("rclone", "sync", ".", "swift:in-segments", f"--swift-chunk-size={clients.segment_bytes}B")
    clients.download("rclone", "copy", "swift:in-segments")
    clients.download("aws", "s3", "sync", "s3://in-segments")
    clients.run("rclone", "purge", "swift:in-segments")
    clients.run("rclone", "rmdir", "swift:in-segments_segments")


def restic_across(clients):
    over_s3 = ["restic", "--no-cache", "--repo", f"s3:{clients.node.s3_url()}/by-restic"]
    over_swift = ["restic", "--no-cache", "--repo", "swift:by-restic:/"]
    clients.run(*over_s3, "init")
    clients.run(*over_s3, "backup", ".")
    clients.download(*over_swift, "restore", "latest", "--target")
    clients.run("rclone", "purge", "swift:by-restic")


def boto3_transfers(clients):
    s3, large, down = clients.node.s3(clients.key), clients.tree / "large", clients.root / "large"
    s3.create_bucket(Bucket="by-boto3")
    files = {str(path.relative_to(clients.tree)): path for path in clients.tree.rglob("*") if path.is_file()}
    for name, path in files.items():
        s3.upload_file(path, "by-boto3", name)
    s3.copy({"Bucket": "by-boto3", "Key": "large"}, "by-boto3", "copy")
    for name, path in (files | {"copy": large}).items():
        s3.download_file("by-boto3", name, down)
        assert filecmp.cmp(path, down, shallow=False), name
        filecmp.clear_cache()
    down.unlink()
    clients.run("rclone", "purge", "s3:by-boto3")


WORK = [aws_then_swift, swift_then_s3, rclone_both_ways, rclone_in_segments, restic_across, boto3_transfers]


@pytest.mark.parametrize("work", WORK)
def test_a_tree_goes_up_and_comes_down(gateway, tmp_path, work):
    work(Clients(gateway.node, gateway.key, tmp_path, FILE_MIB))


@pytest.mark.soak
@pytest.mark.parametrize("work", WORK)
def test_a_tree_with_a_file_of_gigabytes_goes_up_and_comes_down(make_node, tmp_path, work):
    node = make_node(drives=1, drive_size="10G")
    try:
        work(Clients(node, node.json("key", "create", "k"), tmp_path, 2560))
    finally:
        shutil.rmtree(tmp_path / "tree")


def test_tls_shares_the_port_and_can_be_required(make_node, tmp_path):
    certificate, secret = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", secret]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    node = make_node(drives=1, flags=["--s3-tls-cert", certificate, "--s3-tls-key", secret])
    key, data = node.json("key", "create", "k"), noise("tls", MIB)
    with pytest.raises(ClientError, match="requires TLS"):
        node.s3(key).list_buckets()
    secure = boto3.client(
        "s3",
        endpoint_url=node.s3_url().replace("http:", "https:"),
        aws_access_key_id=key["access_key"],
        aws_secret_access_key=key["secret_key"],
        verify=str(certificate),
        config=Config(proxies={}),
    )
    with closing(secure):
        secure.create_bucket(Bucket="secure")
        for body in [b"", data]:
            secure.put_object(Bucket="secure", Key="a", Body=body)
            assert secure.get_object(Bucket="secure", Key="a")["Body"].read() == body

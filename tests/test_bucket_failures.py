"""Buckets in a cluster: writers that race, and nodes that die during uploads."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.exceptions import BotoCoreError, ClientError
from data import noise
from harness import KIB, MIB, wait_for

BUCKET = "bkt"
NAMES = 6


def status_of(call):
    try:
        return call()["ResponseMetadata"]["HTTPStatusCode"]
    except ClientError as error:
        return error.response["ResponseMetadata"]["HTTPStatusCode"]


def race_for_one_name(clients):
    def put(number):
        client = clients[number % len(clients)]
        return status_of(
            lambda: client.put_object(Bucket=BUCKET, Key="race", Body=str(number), IfNoneMatch="*")
        )

    with ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(put, range(16)))
    assert sorted(statuses) == [200] + [412] * 15
    for client in clients:
        assert client.get_object(Bucket=BUCKET, Key="race")["Body"].read() == b"%d" % statuses.index(200)
    clients[0].delete_object(Bucket=BUCKET, Key="race")


class Uploader(threading.Thread):
    """Overwrites a few names of its own through one node, whether or not that node is there."""

    def __init__(self, client, prefix):
        super().__init__(daemon=True)
        self.client, self.prefix = client, prefix
        # For each name: the last body that was acknowledged, and those tried since, as seeds and sizes.
        self.allowed = {}
        self.acknowledged = self.failed = 0
        self.stopping = False
        self.start()

    def upload(self, name, body):
        where = {"Bucket": BUCKET, "Key": name}
        if len(body) <= 5 * MIB:
            self.client.put_object(**where, Body=body)
            return
        where["UploadId"] = self.client.create_multipart_upload(**where)["UploadId"]
        parts = [
            {
                "PartNumber": number,
                "ETag": self.client.upload_part(**where, PartNumber=number, Body=part)["ETag"],
            }
            for number, part in [(1, body[: 5 * MIB]), (2, body[5 * MIB :])]
        ]
        self.client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})

    def run(self):
        dice = random.Random(self.prefix)
        for turn in itertools.takewhile(lambda _: not self.stopping, itertools.count()):
            name = f"{self.prefix}/{dice.randrange(NAMES)}"
            content = (f"{name} {turn}", dice.choice([0, 100, 20 * KIB, MIB + 1, 3 * MIB, 5 * MIB + 7]))
            self.allowed.setdefault(name, [None]).append(content)
            try:
                self.upload(name, noise(*content))
            except (BotoCoreError, ClientError):
                self.failed += 1
                time.sleep(0.2)
            else:
                self.allowed[name] = [content]
                self.acknowledged += 1

    def advance(self):
        goal = self.acknowledged + 3
        wait_for(lambda: self.acknowledged >= goal, f"uploads through {self.prefix}")

    def stop(self):
        self.stopping = True
        self.join()

    def verify(self, client):
        for name, allowed in self.allowed.items():
            try:
                body = client.get_object(Bucket=BUCKET, Key=name)["Body"].read()
            except client.exceptions.NoSuchKey:
                assert None in allowed, f"{name} is lost"
            else:
                assert any(body == noise(*content) for content in allowed if content), f"{name} is wrong"


@pytest.mark.parametrize("deaths", [1, pytest.param(12, marks=pytest.mark.soak)])
def test_deaths_during_uploads_lose_nothing_and_show_nothing_partial(make_cluster, deaths):
    cluster = make_cluster()
    first = cluster.nodes[0]
    first.run("bucket", "create", BUCKET)
    key = first.json("key", "create", "test")
    clients = [node.s3(key) for node in cluster.nodes]
    race_for_one_name(clients)

    for death, victim in zip(range(deaths), itertools.cycle(cluster.nodes)):
        near, far = cluster.others(victim)
        near.run("bucket", "move", BUCKET, "--node", (far if death % 2 else victim).name)
        uploaders = {node: Uploader(node.s3(key), f"{node.name}-{death}") for node in cluster.nodes}
        try:
            for uploader in uploaders.values():
                uploader.advance()
            victim.kill()
            uploaders[near].advance()
            uploaders[far].advance()
        finally:
            for uploader in uploaders.values():
                uploader.stop()
        assert uploaders[near].failed == uploaders[far].failed == 0
        victim.start()
        for uploader in uploaders.values():
            uploader.verify(victim.s3(key))
        client = near.s3(key)
        for found in client.list_objects_v2(Bucket=BUCKET)["Contents"]:
            client.delete_object(Bucket=BUCKET, Key=found["Key"])
        for upload in client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", []):
            client.abort_multipart_upload(Bucket=BUCKET, Key=upload["Key"], UploadId=upload["UploadId"])
        if deaths > 1:
            cluster.wait_healthy()
    if deaths > 1:
        wait_for(lambda: first.json("bucket", "show", BUCKET)["stored_bytes"] == 0, "the drafts to be freed")

"""A volume, a share and a bucket that are changed at random and read back, each through its protocol."""

import hashlib
import random

from data import read_all
from harness import KIB, MIB
from nfs import Nfs3


def digest(data):
    return hashlib.sha256(data).hexdigest()


class Dataset:
    """`name` on `node`. `contents` gives what a client sees, in a form that can be compared."""

    def __init__(self, node, name, tenant="default"):
        self.node, self.name, self.tenant = node, name, tenant

    def at(self, node, name=None):
        return type(self)(node, name or self.name, self.tenant)

    def create(self, *flags):
        self.node.run(self.kind, "create", self.name, *self.size, "--tenant", self.tenant, *flags)
        return self.admit()

    def admit(self):
        """Lets the test in, as an allow-list does not travel with a dataset."""
        if self.kind != "bucket" and hasattr(self.node, "clients"):
            self.node.run(self.kind, "allow", self.name, "--add", self.node.clients)
        return self

    def snapshot(self, name):
        self.node.run("snapshot", "create", f"{self.name}@{name}")
        return self.contents()

    def snapshots(self):
        return [found["name"] for found in self.node.json("snapshot", "list", self.name)["snapshots"]]

    def contents_at(self, snapshot):
        clone = f"{self.name}-{random.SystemRandom().getrandbits(32):x}"
        self.node.run("clone", f"{self.name}@{snapshot}", clone)
        return self.at(self.node, clone).admit().contents()


class Volume(Dataset):
    kind, size = "volume", ["12M"]

    def change(self, seed):
        rng, handle = random.Random(seed), self.node.connect(self.name)
        for _ in range(20):
            length = rng.choice([512, 4 * KIB, 60 * KIB, MIB + 4 * KIB])
            offset = rng.randrange(0, handle.get_size() - length, 512)
            if rng.random() < 0.25:
                handle.trim(length, offset)
            else:
                handle.pwrite(rng.randbytes(length), offset)
        handle.shutdown()

    def contents(self):
        handle, holes = self.node.connect(self.name), []
        data = read_all(handle, handle.get_size())
        handle.block_status(len(data), 0, lambda _context, _offset, extents, _error: holes.extend(extents))
        handle.shutdown()
        return digest(data), len(data), holes


class Share(Dataset):
    kind, size = "share", []

    def client(self):
        return Nfs3(self.node.nfs_port, self.node.listen)

    def change(self, seed):
        rng = random.Random(seed)
        with self.client() as nfs:
            top = nfs.mount(f"/{self.name}")
            old = [name for name in nfs.names(top) if name.startswith(b"f")]
            for name in rng.sample(old, len(old) // 3):
                nfs.remove(top, name)
            inner = nfs.mkdir(top, f"d{seed}")
            for number in range(12):
                file = nfs.create(top, f"f{seed}-{number}", mode=0o600 + number)
                nfs.write(file, rng.choice([0, 5, MIB]), rng.randbytes(rng.choice([1, 9000, 300 * KIB])))
            nfs.link(file, inner, "link")
            nfs.symlink(inner, "symlink", f"../f{seed}-0")

    def contents(self):
        def walk(directory):
            found = {}
            for entry in nfs.entries(directory, plus=True)[2:]:
                handle = nfs.lookup(directory, entry.name)
                attr = nfs.getattr(handle)
                if attr.kind == 1:
                    inside = digest(b"".join(nfs.read(handle, at)[0] for at in range(0, attr.size, MIB)))
                else:
                    inside = walk(handle) if attr.kind == 2 else nfs.readlink(handle)
                found[entry.name] = (attr._replace(fsid=0), inside)
            return found

        with self.client() as nfs:
            files = walk(nfs.mount(f"/{self.name}"))
        return files, self.node.json("share", "show", self.name)["count"]


class Bucket(Dataset):
    kind, size = "bucket", []

    def client(self):
        clients = vars(self.node).setdefault("s3_clients", {})
        if self.tenant not in clients:
            key = self.node.json("key", "create", "datasets", "--tenant", self.tenant)
            clients[self.tenant] = self.node.s3(key)
        return clients[self.tenant]

    def keys(self):
        return [found["Key"] for found in self.client().list_objects_v2(Bucket=self.name).get("Contents", [])]

    def change(self, seed):
        rng, s3, old = random.Random(seed), self.client(), self.keys()
        for key in rng.sample(old, len(old) // 3):
            s3.delete_object(Bucket=self.name, Key=key)
        for number in range(6):
            body = rng.randbytes(rng.choice([0, 100, 70 * KIB, MIB + 5]))
            s3.put_object(Bucket=self.name, Key=f"ö/{seed}/{number}", Body=body, Metadata={"seed": str(seed)})

    def contents(self):
        def describe(found):
            return digest(found["Body"].read()), found["ETag"], found["LastModified"], found["Metadata"]

        objects = {key: describe(self.client().get_object(Bucket=self.name, Key=key)) for key in self.keys()}
        return objects, self.node.json("bucket", "show", self.name)["count"]


KINDS = [Volume, Share, Bucket]


def one_of_each(node, tenant="default"):
    """Each is named after its kind, and has had one change."""
    datasets = [kind(node, kind.kind, tenant).create() for kind in KINDS]
    for dataset in datasets:
        dataset.change("first")
    return datasets

"""Runs Cinder's own volume manager on the driver, in the interpreter that has Cinder.

Its database is SQLite, and its message bus is in memory. test_cinder.py calls it.
"""

import json
import sys

from cinder import context, coordination, objects, rpc
from cinder.common import config
from cinder.db import migration
from os_brick.initiator.connectors.nvmeof import NVMeOFConnProps

objects.register_all()
from cinder.volume.manager import VolumeManager  # noqa: E402  Its imports need the objects.

config.CONF(["--config-file", sys.argv[1]], project="cinder")
rpc.init(config.CONF)
migration.db_sync()
coordination.COORDINATOR.start()
admin = context.get_admin_context()
service = objects.Service(admin, host="test@varve", binary="cinder-volume", topic="cinder-volume")
service.create()
manager = VolumeManager(host="test@varve", service_name="varve")
manager.init_host(added_to_cluster=False, service_id=service.id)
assert manager.driver.initialized
OWNER = {"project_id": "project", "user_id": "user"}
TYPE = objects.VolumeType.get_by_name_or_id(admin, "__DEFAULT__").id


def volume(id):
    return objects.Volume.get_by_id(admin, id)


def create(size, **origin):
    fields = {"host": "test@varve#varve", "availability_zone": "nova", "attach_status": "detached"}
    new = objects.Volume(
        admin, size=size, status="creating", volume_type_id=TYPE, **fields, **OWNER, **origin
    )
    new.create()
    manager.create_volume(admin, new, request_spec=objects.RequestSpec(**origin), allow_reschedule=False)
    assert volume(new.id).status == "available"
    return new.id


def attach(id, connector):
    fields = {"volume_id": id, "attach_status": "reserved", "instance_uuid": id}
    attachment = objects.VolumeAttachment(admin, **fields)
    attachment.create()
    info = manager.attachment_update(admin, volume(id), connector, attachment.id)
    if info["driver_volume_type"] == "nvmeof":
        target = NVMeOFConnProps(json.loads(json.dumps(info))).targets[0]
        assert target.nguid and target.portals[0].transport == "tcp"
    return attachment.id, info


def detach(id, attachment):
    manager.attachment_delete(admin, attachment, volume(id))
    # As Cinder's API does next.
    manager.db.volume_detached(admin, id, attachment)


def snapshot(id):
    fields = {"volume_id": id, "volume_size": volume(id).size, "volume_type_id": TYPE}
    new = objects.Snapshot(admin, status="creating", **fields, **OWNER)
    new.create()
    manager.create_snapshot(admin, objects.Snapshot.get_by_id(admin, new.id))
    return new.id


def mark(thing, status):
    thing.status = status
    thing.save()
    return thing


def extend(id, size):
    manager.extend_volume(admin, mark(volume(id), "extending"), size, [])
    assert volume(id).size == size


def revert(id, snapshot):
    taken = mark(objects.Snapshot.get_by_id(admin, snapshot), "restoring")
    manager.revert_to_snapshot(admin, mark(volume(id), "reverting"), taken)


def delete(id):
    for taken in objects.SnapshotList.get_all_for_volume(admin, id):
        manager.delete_snapshot(admin, taken)
    manager.delete_volume(admin, volume(id))


def stats():
    return manager.driver.get_volume_stats(refresh=True)


for line in sys.stdin:
    step, args, options = json.loads(line)
    print(json.dumps(globals()[step](*args, **options)), flush=True)

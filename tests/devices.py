"""Loop devices, and file systems that hang. They take root."""

import os
import subprocess
from contextlib import contextmanager

import pytest

needs_loop_devices = pytest.mark.skipif(
    not os.access("/dev/loop-control", os.W_OK), reason="needs loop devices"
)


def system(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def frozen(mount_point):
    # fsfreeze takes whichever file system holds the path, so make sure that it is the test's own.
    assert mount_point.is_mount()
    system("fsfreeze", "--freeze", mount_point)
    try:
        yield
    finally:
        system("fsfreeze", "--unfreeze", mount_point)

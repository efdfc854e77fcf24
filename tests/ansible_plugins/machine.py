"""Ansible's connection to a machine of `machines.py`. `ansible_host` is the process id of its init."""

import shutil
import subprocess
from pathlib import Path

from ansible.errors import AnsibleConnectionFailure
from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: machine
short_description: Enters a test's container
description: Enters a test's container.
"""
ENVIRONMENT = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root", "LANG": "C.UTF-8"}


class Connection(ConnectionBase):
    transport = "machine"
    has_pipelining = True

    def _connect(self):
        self.init = self._play_context.remote_addr
        self.root = Path(f"/proc/{self.init}/root")
        if not self.init.isdigit() or not (self.root / ".packages").exists():
            raise AnsibleConnectionFailure("the machine is off")
        return self

    def exec_command(self, cmd, in_data=None, sudoable=True):
        self._connect()
        # As the SSH connection does, so that a test sees what a user's log would hold.
        self._display.vvv(f"EXEC {cmd}")
        command = ["nsenter", "--all", "--root", "--wd", f"--target={self.init}", "sh", "-c", cmd]
        done = subprocess.run(
            command, input=in_data or b"", capture_output=True, env=ENVIRONMENT, check=False
        )
        return done.returncode, done.stdout, done.stderr

    def put_file(self, in_path, out_path):
        shutil.copyfile(in_path, self._connect().root / out_path.lstrip("/"))

    def fetch_file(self, in_path, out_path):
        shutil.copyfile(self._connect().root / in_path.lstrip("/"), out_path)

    def close(self):
        pass

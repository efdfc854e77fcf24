"""Real `varve mount` processes, for the end-to-end tests."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from harness import PATIENCE_SECONDS, VARVE, wait_for

needs_fuse = pytest.mark.skipif(not os.access("/dev/fuse", os.R_OK | os.W_OK), reason="needs /dev/fuse")


def is_mounted(path):
    """Asks only the kernel, so that a stopped mount cannot hang the test."""
    return any(line.split()[1] == str(path) for line in Path("/proc/mounts").read_text().splitlines())


class Mount:
    """One mount at `path`. With a `token` it needs no `node`. Its output lies beside `path`."""

    def __init__(self, node, share, path, *flags, token=None, prefix=()):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        directory = [] if token else ["--dir", node.dir]
        self.command = list(map(str, [*prefix, VARVE, *directory, "mount", share, self.path, *flags]))
        self.environment = {name: value for name, value in os.environ.items() if name != "VARVE_SHARE_KEY"}
        if token:
            self.environment["VARVE_SHARE_KEY"] = token
        self.stdout = self.path.with_name(f"{self.path.name}.stdout")
        self.stderr = self.path.with_name(f"{self.path.name}.stderr")
        self.process = None

    def start(self):
        """Runs `varve mount` and waits for its `ready` line."""
        assert not self.running()
        with open(self.stdout, "w") as stdout, open(self.stderr, "a") as stderr:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, env=self.environment
            )

        def ready():
            assert self.running(), f"varve mount exited {self.process.returncode}:\n{self.log()}"
            return self.stdout.read_text().startswith("ready")

        wait_for(ready, "the mount's ready line")
        return self

    def running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self):
        """Unmounts cleanly."""
        self.process.terminate()
        assert self.process.wait(PATIENCE_SECONDS) == 0, self.log()
        assert not is_mounted(self.path)

    def kill(self):
        """kill -9, if it still runs, and then clears away the dead mount."""
        if self.running():
            self.process.send_signal(signal.SIGKILL)
        if is_mounted(self.path):
            command = ["umount", "-c", "-f", "-l"] if os.geteuid() == 0 else ["fusermount3", "-u", "-z"]
            subprocess.run([*command, self.path], check=True, timeout=PATIENCE_SECONDS)
        if self.process:
            self.process.wait(PATIENCE_SECONDS)

    def restart(self):
        self.stop()
        return self.start()

    def log(self):
        """What all starts wrote to stderr."""
        return self.stderr.read_text(errors="replace") if self.stderr.exists() else ""

    def __truediv__(self, name):
        return self.path / name

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, failure, *_):
        try:
            if self.running() and not failure:
                self.stop()
        finally:
            self.kill()
            print(f"--- log of the mount {self.path.name} ---\n{self.log()[-4000:]}")
        assert "panicked" not in self.log()

"""A real PostgreSQL on loopback, for tests: a context manager with a `url`."""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

from tests.support.redis import HOST, Running, free_port, wait_until


def postgres_program():
    """Debian keeps it off the PATH."""
    return str(max(Path("/usr/lib/postgresql").glob("*/bin/postgres"), default="postgres"))


class PostgresServer(Running):
    password = "open/sesame@9"

    @property
    def url(self):
        return f"postgresql://owner:{quote(self.password, safe='')}@{HOST}:{self.port}/postgres"

    def _begin(self):
        folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
        (folder / "password").write_text(self.password)
        options = {"cwd": folder, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:  # It refuses to run as root.
            options |= {"user": "nobody", "extra_groups": []}
            for path in (folder, folder / "password"):
                shutil.chown(path, "nobody")
        program = Path(shutil.which(postgres_program())).resolve()
        create = "-D data -U owner --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
        subprocess.run(
            [program.with_name("initdb"), *create.split()], check=True, capture_output=True, **options
        )
        self.port = free_port()
        with (folder / "log").open("w") as log:
            command = [program, "-D", "data", "-F", "-h", HOST, "-p", str(self.port), "-k", ""]
            process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        self._stack.callback(process.wait)
        self._stack.callback(process.send_signal, signal.SIGQUIT)

        def ready():
            said = (folder / "log").read_text()
            if process.poll() is not None:
                raise RuntimeError(f"postgres ended:\n{said}")
            return "ready to accept connections" in said

        wait_until(ready, "postgres to start")

"""Runs in the machine of systemd.py, as a service: a line of JSON for each script, and one back."""

import glob
import json
import subprocess
import tempfile

(name,) = glob.glob("/dev/vport*")
with open(name, "r+b", buffering=0) as port, open(port.fileno(), "rb", closefd=False) as lines:
    port.write(b"\n")
    for line in lines:
        # Not a pipe, which whatever the script leaves running would keep open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            ended = subprocess.run(["bash", "-ec", json.loads(line)], stdout=stdout, stderr=stderr)
            said = [
                (file.seek(0), file.read().decode(errors="replace"))[1] for file in (stdout, stderr)
            ]
        reply = json.dumps([ended.returncode, *said]).encode() + b"\n"
        while reply:
            reply = reply[port.write(reply) :]

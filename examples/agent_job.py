"""An agent's whole job: clone, install, close the network, test, serve, and look from outside.

    python examples/agent_job.py https://git.example.com/app.git https://index.example.com/simple

The repository needs a requirements.txt that includes pytest. If the index keeps its files on
another host, name that host too, with --allow.
"""

import argparse
import urllib.request
from urllib.parse import urlsplit

from sandlease import Sandbox

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("repository", help="the URL to clone")
parser.add_argument("index", help="the URL of a Python package index")
parser.add_argument("--allow", action="append", default=[], metavar="HOST")
parser.add_argument("--image", help="one with git and Python; by default, the host's own tools")
job = parser.parse_args()

hosts = [urlsplit(url).netloc.rpartition("@")[2] for url in (job.repository, job.index)]

with Sandbox.ephemeral(image=job.image, network=hosts + job.allow, ttl="30m") as box:
    box.run(["git", "clone", "--", job.repository, "app"], check=True)
    box.run("python3 -m venv venv", check=True)
    box.run(
        "venv/bin/pip install --no-compile -r app/requirements.txt",
        env={"PIP_INDEX_URL": job.index, "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        check=True,
    )

    # The repository's own code runs from here on, and can send nothing anywhere.
    box.set_network("none")

    # A failing test is an answer. A broken sandbox would raise instead.
    tests = box.run("../venv/bin/python -m pytest -q", cwd="app", timeout="10m")
    print(f"pytest exited with {tests.exit_code}: {tests.stdout.splitlines()[-1]}")

    server = box.spawn("../venv/bin/python -m http.server 8000", cwd="app")
    server.wait_for_port(8000)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(box.forward(8000).url) as page:
        print(f"its front page says: {page.read(200).decode(errors='replace').strip()}")

    for refusal in box.network_refusals():
        print(f"refused {refusal.host}:{refusal.port}, because {refusal.reason}")

raise SystemExit(tests.exit_code)

"""The least that the Engine API needs for a container and a command: a baseline."""


def start(api, image):
    config = {"Image": image, "Cmd": ["sleep", "600"], "HostConfig": {"NetworkMode": "none"}}
    container = api.post("/containers/create", json=config).raise_for_status().json()["Id"]
    api.post(f"/containers/{container}/start").raise_for_status()
    return container


def run(api, container, *argv):
    config = {"Cmd": argv, "AttachStdout": True, "AttachStderr": True}
    made = api.post(f"/containers/{container}/exec", json=config).json()["Id"]
    api.post(f"/exec/{made}/start", json={}).raise_for_status()
    assert api.get(f"/exec/{made}/json").json()["ExitCode"] == 0


def remove(api, container):
    api.delete(f"/containers/{container}?force=1").raise_for_status()


def cycle(api, image):
    container = start(api, image)
    run(api, container, "true")
    remove(api, container)

"""E2B's template builds, which `sandlease serve` lacks. It keeps the requests and runs nothing."""

import io
import json
import tarfile
import uuid
from urllib.parse import unquote, urlsplit

import httpx
from e2b.api.client import models


def valid(model, body):
    request = model.from_dict(json.loads(body))
    assert not request.additional_properties
    return request


class Templates:
    def __init__(self, url):
        self.url = url
        self.tags = {}
        """By name. As at E2B, a name exists before its build has succeeded."""
        self.sizes = {}
        """By name. A sandbox can't have another size than its template."""
        self.builds = []
        self.uploaded = []
        self.error = None
        """Why builds fail."""

    def answer(self, method, path, body):
        """None for a request that isn't about a build."""
        match method, *map(unquote, urlsplit(path).path.split("/")[1:]):
            case "POST", "v2", "sandboxes" if not self._fits(json.loads(body)):
                return httpx.Response(400, json={"code": 400, "message": "its size is fixed"})
            case "GET", "templates", "aliases", name if name in self.tags:
                return httpx.Response(200, json={"templateID": name, "public": False})
            case "GET", "templates", "aliases", _:
                return httpx.Response(404, json={"code": 404, "message": "no such template"})
            case "POST", "v3", "templates":
                request = valid(models.TemplateBuildRequestV3, body)
                name = request.name
                self.sizes[name] = request.cpu_count or 2, request.memory_mb or 1024
                self.tags.setdefault(name, ["default"])
                lists = {"names": [name], "tags": ["default"], "aliases": [name]}
                ids = {"templateID": name, "buildID": "b"}
                return httpx.Response(202, json=ids | lists | {"public": False})
            case "GET", "templates", _, "files", _:
                return httpx.Response(201, json={"present": False, "url": f"{self.url}/storage"})
            case "PUT", "storage":
                with tarfile.open(fileobj=io.BytesIO(body)) as tar:
                    self.uploaded += [member.name for member in tar if member.isfile()]
                return httpx.Response(200)
            case "POST", "v2", "templates", _, "builds", _:
                self.builds.append(valid(models.TemplateBuildStartV2, body).to_dict())
                return httpx.Response(202, json={})
            case "GET", "templates", name, "builds", build, "status":
                state = {"templateID": name, "buildID": build, "logs": [], "logEntries": []}
                failed = {"status": "error", "reason": {"message": self.error}}
                outcome = failed if self.error else {"status": "ready"}
                return httpx.Response(200, json=state | outcome)
            case "POST", "templates", "tags":
                request = valid(models.AssignTemplateTagsRequest, body)
                self.tags[request.target.removesuffix(":default")] += request.tags
                return httpx.Response(
                    201, json={"tags": request.tags, "buildID": str(uuid.uuid4())}
                )
            case "GET", "templates", name, "tags":
                rest = {"buildID": str(uuid.uuid4()), "createdAt": "2026-01-01T00:00:00Z"}
                return httpx.Response(200, json=[{"tag": tag} | rest for tag in self.tags[name]])
        return None

    def _fits(self, create):
        if size := ({"base": (2, 512)} | self.sizes).get(create["templateID"]):
            return (create.get("cpuCount", size[0]), create.get("memoryMB", size[1])) == size
        return True

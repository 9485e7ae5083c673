"""What a run consists of. The conductor writes it, and every owner reads it."""

from msgspec import Struct

PROVIDERS = ("local", "docker", "vm", "kubernetes", "remote")
FORMS = ("name", "archive", "context")
POOL_SIZES = {"local": 4, "docker": 1, "vm": 1, "kubernetes": 1, "remote": 2}
COLD_IMAGES = 8
"""How many more archives and names there are, whose first use comes amid the failures."""


class Route(Struct, frozen=True):
    """A chain, and the image forms to ask it for. The form "none" is the host's own tools."""

    chain: str
    forms: tuple[str, ...]
    weight: float

    @property
    def providers(self):
        return self.chain.split(",")


class Plan(Struct, frozen=True):
    folder: str
    providers: list[str]
    routes: list[Route]
    image_name: str
    memory: int
    """A limit that no other program asks for, by which the audit knows a cgroup for ours."""
    warden: bool
    tasks: int
    """In each owner."""


def routes(shares):
    """`shares` has the providers in use, and about how much of the mix each needs."""
    docker, vm, kubernetes, remote = (shares.get(name, 0) for name in PROVIDERS[1:])
    # dockerd is also the builder.
    forms = FORMS if "docker" in shares else ("name", "archive")
    every = [
        Route("local", ("none", *forms), 0.85),
        Route("docker", forms, 0.005 + docker),
        Route("vm", forms, 0.7 * vm),
        Route("kubernetes", ("name",), kubernetes),
        Route("remote", ("name",), 0.03 + remote),
        Route("faulty", ("none",), 0.03),
        # The first of these pairs refuses some forms, or is down at times.
        Route("faulty,local", ("none", "archive"), 0.03),
        Route("docker,local", forms, 0.5 * docker),
        Route("kubernetes,docker", forms, 0.5 * kubernetes),
        Route("remote,vm", forms, 0.5 * vm),
    ]
    return [route for route in every if {*route.providers} <= {*shares, "faulty"}]

"""What a run consists of. The conductor writes it, and every owner reads it."""

from msgspec import Struct

PROVIDERS = ("local", "docker", "vm", "kubernetes", "remote")
FORMS = ("name", "archive", "context")
POOL_SIZES = {"local": 4, "docker": 1, "vm": 1, "kubernetes": 1, "remote": 2}
SLOW = ("docker", "vm", "kubernetes")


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


def routes(providers, share):
    """`share` is about how much of the mix each slow provider gets."""
    every = [
        Route("local", ("none", *FORMS), 0.85),
        Route("docker", FORMS, share),
        Route("vm", FORMS, 0.7 * share),
        Route("kubernetes", ("name",), share),
        Route("remote", ("name",), 0.03 + share),
        Route("faulty", ("none",), 0.015 + share),
        # The first of these pairs refuses some forms, or is down at times.
        Route("faulty,local", ("none", "archive"), 0.02 + share),
        Route("docker,local", FORMS, 0.5 * share),
        Route("kubernetes,docker", FORMS, 0.5 * share),
        Route("remote,vm", FORMS, 0.4 * share),
    ]
    return [route for route in every if {*route.providers} <= {*providers, "faulty"}]

"""`pytest --live NAME` runs that vendor's conformance suite against the vendor itself."""


def is_live(request, vendor):
    return request.config.getoption("--live") == vendor

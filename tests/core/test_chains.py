"""Which provider serves, and what is said of those that don't."""

import pytest
from msgspec import structs

from sandlease import Accepts, Image, NoProviderAvailable, Sandbox, SetupFailed
from sandlease.contract import Provider
from tests.support.faulty import FaultyProvider, Vendor


class Container(FaultyProvider):
    pass


class Builder(FaultyProvider):
    container_accepts = Accepts.NAME_OR_CONTEXT


class StockContainer(FaultyProvider):
    """It has `create_vm`, but what comes back is a container that ignores the image."""

    create = Provider.create
    create_vm = FaultyProvider.create


class Vm(StockContainer):
    async def create_vm(self, request):
        return structs.replace(await FaultyProvider.create(self, request), kind="vm")


class LoadingVm(Vm):
    async def load_image(self, request, vm):
        return vm


class Declared(StockContainer):
    sandbox_accepts = Accepts.NAME_OR_CONTEXT


class KeepsDeclaration(Declared):
    container_accepts = Accepts.LOADABLE


class BuilderWithVms(Builder):
    create_vm = FaultyProvider.create


class BuildsWhatItIsGiven(StockContainer):
    async def create_vm(self, request):
        created = await FaultyProvider.create(self, request)
        return structs.replace(created, built_from=request.spec.image)


class DeclaresItsContainers(StockContainer):
    container_accepts = Accepts.LOADABLE


ARCHIVE, CONTEXT = Image.from_archive("app.tar"), Image.from_context("app")


@pytest.fixture
def second(tmp_path):
    return Vendor(tmp_path / "second")


@pytest.mark.parametrize(
    ("shape", "accepts"),
    [
        (Vm, Accepts.LOADABLE),
        (Container, Accepts.NAME),
        (Builder, Accepts.NAME_OR_CONTEXT),
        (Declared, Accepts.NAME_OR_CONTEXT),
        (KeepsDeclaration, Accepts.NAME_OR_CONTEXT),
        (BuilderWithVms, Accepts.LOADABLE),
    ],
)
def test_what_each_shape_accepts(shape, accepts):
    assert shape.sandbox_accepts is accepts


@pytest.mark.parametrize("times", [1, 2])
def test_a_stock_container_is_refused_with_the_declaration_to_add(vendor, times):
    chain = [StockContainer(root=str(vendor.root))] * times
    with pytest.raises(NoProviderAvailable) as caught:
        Sandbox.create(provider=chain, image=ARCHIVE)
    assert str(caught.value).count("declare `sandbox_accepts = Accepts.NAME`") == times
    assert caught.value.reasons["stockcontainer"].code == "IMAGE_REFUSED"
    assert (len(set(vendor.keys("created"))), vendor.inventory()) == (times, {})


@pytest.mark.parametrize("shape", [StockContainer, Vm])
def test_a_refused_sandbox_is_destroyed_and_the_next_serves(vendor, second, shape):
    chain = [shape(root=str(vendor.root)), LoadingVm(root=str(second.root))]
    with Sandbox.ephemeral(provider=chain, image=ARCHIVE) as box:
        assert box.provider == "loadingvm"
        assert (len(vendor.keys("deleted")), vendor.inventory()) == (1, {})
        assert [(e.code, e.fatal) for e in box.errors] == [("IMAGE_REFUSED", False)]


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        (StockContainer, "example.com/app:1"),
        (StockContainer, ARCHIVE | Image.from_registry("example.com/app:1")),
        (BuildsWhatItIsGiven, CONTEXT),
        (DeclaresItsContainers, ARCHIVE),
        (Declared, CONTEXT),
    ],
)
def test_containers_that_pulled_built_or_were_declared_are_let_through(vendor, shape, image):
    with Sandbox.ephemeral(provider=shape(root=str(vendor.root)), image=image) as box:
        assert box.errors == []


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ({"image": ARCHIVE}, "needs a registry name, and the image is only an archive"),
        ({"memory": "1GiB"}, "doesn't offer memory"),
        ({"network": ["example.com"]}, "doesn't offer network allow-list"),
        ({"isolation": "vm"}, "its isolation is 'process'"),
        ({"user": "app"}, "doesn't offer user"),
    ],
)
def test_what_cant_be_enforced_is_refused_before_any_create(vendor, option, reason):
    with pytest.raises(NoProviderAvailable, match=reason) as caught:
        Sandbox.create(**option)
    assert (caught.value.retryable, vendor.keys("create")) == (False, [])


@pytest.mark.parametrize("fault", ["ProviderUnavailable", "QuotaExceeded", "bug", "late_reply"])
def test_an_outage_falls_through_and_cools_the_provider_down(vendor, fault):
    vendor.inject("create", fault)
    chain = [vendor.provider(create_timeout=1 if fault == "late_reply" else 60), "local"]
    with Sandbox.ephemeral(provider=chain) as box:
        assert box.provider == "local"
        assert box.errors[0].message.startswith("faulty: ")
        assert vendor.inventory() == {}
    with Sandbox.ephemeral(provider=chain) as box:
        assert (box.provider, box.errors, len(vendor.keys("create"))) == ("local", [], 1)


def test_a_cooling_provider_is_still_tried_when_no_other_serves(vendor, second):
    vendor.inject("create", "ProviderUnavailable")
    second.inject("check", "Unsupported*")
    chain = [vendor.provider(), Container(root=str(second.root))]
    with pytest.raises(NoProviderAvailable, match=r"(?s)faulty: injected.*container: injected"):
        Sandbox.create(provider=chain)
    with Sandbox.ephemeral(provider=chain) as box:
        assert box.provider == "faulty"


def test_a_failed_setup_doesnt_fall_through(vendor):
    with pytest.raises(SetupFailed):
        Sandbox.create(provider="local,faulty", setup="exit 1")
    assert vendor.keys("create") == []

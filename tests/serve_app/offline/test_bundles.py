import asyncio

from contracts.errors import RequestError
from serve_app.offline.bundles import Bundler, results_of


class Ingress:
    """A call ends when its body's future does."""

    def __init__(self):
        self.sizes = []
        self.bundler = Bundler(self.send)

    def send(self, bundle):
        self.sizes.append(len(bundle))
        return results_of([body["outcome"] for _, body in bundle])

    async def start(self, count):
        outcomes = [asyncio.Future() for _ in range(count)]
        calls = [asyncio.create_task(self.bundler.invoke("", {"outcome": o})) for o in outcomes]
        while sum(self.sizes) < count:
            await asyncio.sleep(0.001)
        return calls, outcomes


def test_calls_share_a_bundle_but_neither_wait_for_nor_fail_each_other():
    async def run():
        ingress = Ingress()
        calls, outcomes = await ingress.start(35)
        assert ingress.sizes == [32, 3]
        outcomes[1].set_exception(RequestError("Too long.", 400))
        outcomes[2].set_exception(KeyError("bug"))
        outcomes[3].set_result("early")
        refused, failed, early = await asyncio.gather(*calls[1:4], return_exceptions=True)
        assert (refused.status, failed.status, early) == (400, 500, "early")
        outcomes[0].set_result("late")
        assert await calls[0] == "late"

    asyncio.run(run())


def test_a_bundle_is_stopped_once_nobody_awaits_any_of_it():
    async def run():
        calls, outcomes = await Ingress().start(2)
        calls[0].cancel()
        await asyncio.sleep(0.01)
        outcomes[1].set_result("wanted")
        assert await calls[1] == "wanted"
        await asyncio.wait([outcomes[0]], timeout=60)
        assert outcomes[0].cancelled()

    asyncio.run(run())

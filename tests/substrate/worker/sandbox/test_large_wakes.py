"""Current releases of runsc let a large actor run while its pages are still being loaded."""

from bench.large_heap import ask, heap_program
from substrate.worker.sandbox.gvisor.control_socket import BACKGROUND_BYTES

HEAP_MIB = 3 * BACKGROUND_BYTES >> 20


def test_a_large_actor_is_whole_when_it_is_saved_again_as_soon_as_it_wakes(client):
    with client.create(command=["python3", "-c", heap_program(HEAP_MIB, 1)], port=8080) as actor:
        secret = ask(actor, "/ping")["secret"]
        actor.suspend()
        ask(actor, "/scattered")
        actor.suspend()
        actor.resume()
        mark = actor.checkpoint()  # It replaces the image that is being read.
        ask(actor, "/scattered")
        actor.rollback(mark)
        assert ask(actor, "/verify") == {"secret": secret, "count": 1, "intact": True}

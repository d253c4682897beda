from scheduler.actor import Checkpoint
from scheduler.records import codec

FORMAT_1_RECORD = bytes.fromhex(
    "0100000000000000000000000000000000d709aff9abc71daa15c291fcc54f385a35988a1017059a4c448bf3ce1aa17b"
    "5adc0025a0a173a161c40001cb3ff8000000000000a08080c0a953757370656e646564c0c00000010000a0a0a374776f"
    "c0c290909090000000c2c2c090c0c002"
)
FORMAT_1_TRAITS = bytes.fromhex("95a6677669736f729091a17891a4736565649194a36f6e6591a178c3c2")


def test_a_stored_record_still_names_its_own_blobs_when_it_is_written_again():
    """A write stores only the blobs that changed, so one that encoded differently would be missing."""
    actor = codec.decode("id", FORMAT_1_RECORD, b"spec", FORMAT_1_TRAITS)
    assert (actor.checkpoints, actor.failures) == ((Checkpoint("one", frozenset("x"), True, False),), 2)
    assert codec.digests(codec.encode(actor)) == codec.digests(FORMAT_1_RECORD)

from bench.large_heap import heap_program


def test_damage_is_noticed_even_if_the_page_is_rewritten_first():
    program = {}
    exec(heap_program(1, 1).rpartition("HTTPServer(")[0], program)
    program["churn"]([0, 1])
    program["check"](range(256))
    assert program["intact"]
    program["heap"][5000] ^= 1
    program["churn"]([0, 1])
    program["check"](range(256))
    assert not program["intact"]

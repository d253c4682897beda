import inspect
from pathlib import Path

import pytest

import substrate
from substrate.client import arguments


def test_sizes_and_durations_are_numbers_or_strings():
    spec = arguments.actor_spec({"memory": "512Mi", "cpu": "500m", "persist": [Path("/a")], "egress": []})
    assert spec == arguments.actor_spec({"memory": 2**29, "cpu": 0.5, "persist": ("/a",), "egress": ()})
    assert (spec.memory, spec.cpu, spec.persist, spec.HasField("access")) == (2**29, 0.5, ["/a"], True)
    assert arguments.seconds("1m30s", "ttl") == arguments.seconds(90, "ttl") == 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "make test"}, r"write \['sh', '-c', 'make test'\]"),
        ({"egress": "example.com"}, r"egress must be a list.*\['example.com'\]"),
        ({"persist": Path("/a")}, "persist must be a list"),
        ({"command": ["sleep", 1]}, "each item of command must be a string, not int"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"env": {"A": 1}}, r"env\['A'\] must be a string"),
        ({"env": ["A=1"]}, "env must be a dict"),
        ({"env": {"A=": "1"}}, "cannot name"),
        ({"port": 70000}, "port must be"),
        ({"memory": "lots"}, "not a size"),
        ({"memory": 0}, "more than zero"),
        ({"secret_env": {"A": ["name"]}}, "must be a pair"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(substrate.InvalidArgument, match=message):
        arguments.actor_spec(options)


def test_a_misspelt_option_is_not_ignored():
    with pytest.raises(TypeError, match="memroy"):
        arguments.actor_spec({"memroy": "1Gi"})


@pytest.mark.parametrize("name", ["Client", "Actor", "Process", "Shell"])
def test_both_clients_have_the_same_methods(name):
    def methods(kind):
        return {
            name: list(inspect.signature(method).parameters)
            for name, method in inspect.getmembers(kind, inspect.isfunction)
            if not name.startswith("_")
        }

    assert methods(getattr(substrate, name)) == methods(getattr(substrate.aio, name))

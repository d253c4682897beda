from rich.console import Console

from ax_api.cli.top import slot_grid
from substrate.proto import control_pb2 as pb


def test_the_grid_has_a_cell_for_each_slot():
    residents = [
        {"atespace": "default", "name": "[bold]\x1b", "state": "Running", "frozen": True},
        {"atespace": "team", "name": "a-rather-long-name-17", "state": "Resuming"},
    ]
    console = Console(width=100)
    with console.capture() as capture:
        console.print(slot_grid([pb.Worker(name="w0", slots=3, residents=residents)]))
    assert capture.get().split() == ["w0", "2/3", "=", r"[bold]\x1b", "+", "…-long-name-17", "."]


def test_on_a_terminal_it_follows_the_slots_until_ctrl_c(ax):
    with ax.terminal("top") as terminal:
        terminal.expect("Slots: ")
        box = ax.cluster.connect(atespace=ax.atespace).create("newcomer")
        box.resume()
        terminal.expect("newcomer")
        box.delete()
        terminal.type("\x03")
        terminal.expect(r"\x1b\[\?25h")  # The cursor is back.
        assert terminal.process.wait(10) == 130

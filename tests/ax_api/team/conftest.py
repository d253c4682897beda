from tests.ax_api.cli.conftest import ax  # noqa: F401
from tests.ax_api.controller.rig import rig  # noqa: F401

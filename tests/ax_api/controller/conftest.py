from tests.ax_api.controller.rig import rig  # noqa: F401

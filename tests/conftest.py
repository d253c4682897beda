"""Settings for the whole run, and the fixtures that every package's tests share."""

import os
import signal

# Set before anything imports boto3, gRPC or Ray. No test may reach a real account or a metadata address.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    GRPC_ENABLE_FORK_SUPPORT="0",
    RAY_USAGE_STATS_ENABLED="0",
)
# Nor E2B's service: until a test points its SDK at a cluster, it finds a closed port.
os.environ.update(
    dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), "http://127.0.0.1:1"),
    E2B_DOMAIN="localhost:1",
    E2B_API_KEY="e2b_00",
)
# Nor may one download gVisor's release. Name a build of your own to run the suite on that.
os.environ["AX_RUNSC"] = os.environ.get("AX_RUNSC") or "debian"

# A shell's background job ignores SIGINT, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.support.servers", "tests.support.cluster"]

# The slow folders go first, so that the test processes end together.
ORDER = (
    "system",
    "faults",
    "examples",
    "deploy",
    "bench",
    "ax_api",
    "scheduler",
    "snapshot",
    "substrate",
    "fuzz",
)


def pytest_collection_modifyitems(config, items):
    def rank(item):
        folder = item.path.relative_to(config.rootpath / "tests").parts[0]
        return ORDER.index(folder) if folder in ORDER else 0

    items.sort(key=rank)

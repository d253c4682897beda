"""Inspect's own checks of a sandbox provider, in a template that it builds from an image."""

import asyncio
import sys
from pathlib import Path

from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider

# What fails because of the provider, or of what E2B's API specifies.
AS_ROOT, NO_USER = "the provider reads and writes as root", "the provider's file calls take no user"
EXPECTED = {
    "test_read_file_not_allowed": AS_ROOT,
    "test_write_text_file_without_permissions": AS_ROOT,
    "test_write_binary_file_without_permissions": AS_ROOT,
    "test_read_file_as_user": NO_USER,
    "test_write_file_as_user": NO_USER,
    "test_exec_permission_error": "the provider returns bash's exit code 126, and raises nothing",
    "test_exec_large_command": "the provider joins the command into one argument, over Linux's 128 KiB",
    "test_exec_timeout_not_raised_on_fast_signal_death": "in E2B's API, death by a signal is exit code -1",
    "test_exec_as_nonexistent_user": "in E2B's API, an unknown user is an error of authentication",
}


async def main():
    base = Path(sys.argv[1], "environment/Dockerfile").read_text().splitlines()[0]
    # E2B looks for a relative file in the user's home, and the checks expect it where commands run.
    (dockerfile := Path("Dockerfile").absolute()).write_text(f"{base}\nWORKDIR /root\n")
    await Provider.task_init("check", None)
    permits = asyncio.Semaphore(4)

    async def failure_of(check):
        async with permits:
            sandboxes = await Provider.sample_init("check", str(dockerfile), {})
            try:
                await check(sandboxes["default"])
            except Exception as error:
                return repr(error)[:300]
            finally:
                await Provider.sample_cleanup("check", None, sandboxes, False)

    checks = {name: check for name, check in vars(self_check).items() if name.startswith("test_")}
    results = await asyncio.gather(*map(failure_of, checks.values()))
    failures = {name: failure for name, failure in zip(checks, results, strict=True) if failure}
    print(f"  {len(checks) - len(failures)} of Inspect's {len(checks)} checks pass")
    for name, failure in failures.items():
        print(f"    {name}: {EXPECTED.get(name, failure)}")
    assert failures.keys() == EXPECTED.keys(), failures.keys() ^ EXPECTED.keys()


asyncio.run(main())

"""The files that the guest keeps for programs in the sandbox. /dev is in RAM, and never a kept folder."""

FOLDER = "/dev/ax"
ACTOR_ID = f"{FOLDER}/actor-id"
SHELL_SCRIPT = f"{FOLDER}/shell-"  # Followed by the shell's process id.
SETUID_SOCKET = f"{FOLDER}/setuid"

# The worker provides these. The first two exist only under a runsc that ignores setuid bits.
SETUID_STUB, SETUID_LAUNCHER = "/.ax/setuid/stub", "/.ax/setuid/launcher"
EXPORT_CHANGES = "/.ax/export-changes"
IMAGE = "/.ax/image"  # In a step of a build, the image without the sandbox's changes.

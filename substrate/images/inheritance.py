"""What an actor's spec takes from its image: the working directory and the command."""

from substrate.images.image import Image, has_file
from substrate.model import specs
from substrate.proto.control_pb2 import ActorSpec

AX_RUNNER = "/usr/local/bin/ax-task-runner"


def inherit(spec: ActorSpec, image: Image, *, command: bool) -> None:
    """Fill in what `spec` leaves empty."""
    if spec.job and has_file(image, AX_RUNNER):
        return  # The image was made for AX's runner, which idles in /workspace if it is given no command.
    if not spec.cwd and image.cwd != "/":  # An image with no WORKDIR has "/".
        spec.cwd = image.cwd
    if command and not spec.command:
        spec.command[:] = image.command
    specs.check_process(list(spec.command), {}, spec.cwd)

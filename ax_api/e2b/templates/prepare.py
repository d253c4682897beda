"""Gives an image what E2B's SDKs expect. Its text runs as root in a build step, on our own Python.

With no argument it prepares a new template. With one, it adds that user.
"""

import os
import shutil
import subprocess
import sys

FIRST_ID = 1000


def rows(path: str) -> list[list[str]]:
    with open(path, "a+", errors="replace") as file:
        file.seek(0)
        return [row for line in file if len(row := line.rstrip("\n").split(":")) > 2]


def append(path: str, line: str) -> None:
    with open(path, "rb+") as file:
        file.write(b"\n" * (file.read()[-1:] not in b"\n") + f"{line}\n".encode())


def add_user(name: str) -> None:
    users, groups = rows("/etc/passwd"), rows("/etc/group")
    if name.isdecimal() or name == "root" or any(row[0] == name for row in users):
        return
    taken = {row[2] for row in users + groups}
    uid = next(number for number in range(FIRST_ID, 60000) if str(number) not in taken)
    gid = next((int(row[2]) for row in groups if row[0] == name), uid)
    append("/etc/passwd", f"{name}:x:{uid}:{gid}::/home/{name}:/bin/bash")
    if gid == uid:
        append("/etc/group", f"{name}:x:{gid}:")
    if os.path.exists("/etc/shadow"):
        append("/etc/shadow", f"{name}:*:::::::")
    os.makedirs(f"/home/{name}", exist_ok=True)
    os.chown(f"/home/{name}", uid, gid)


def prepare() -> None:
    if not os.path.exists("/bin/bash"):
        sys.exit("the image has no /bin/bash, in which E2B's SDKs run every command")
    add_user("user")
    if not shutil.which("sudo"):
        install = "apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y sudo"
        if not shutil.which("apt-get") or subprocess.call(["/bin/bash", "-c", install]):
            print("Warning: the image has no sudo, and apt-get could not install it")
    os.makedirs("/etc/sudoers.d", exist_ok=True)
    with open("/etc/sudoers.d/e2b", "w") as file:
        file.write("user ALL=(ALL:ALL) NOPASSWD: ALL\n")
    os.chmod(file.name, 0o440)
    for top in ("/code", "/usr/local"):
        os.makedirs(top, exist_ok=True)
        for folder, _, _ in os.walk(top):
            os.chmod(folder, 0o777)


if __name__ == "__main__":
    os.makedirs("/etc", exist_ok=True)
    add_user(sys.argv[1]) if sys.argv[1:] else prepare()

"""The `sudo` of the built-in images, since conda-forge has none. It runs inside a sandbox.

A setuid copy of `env`, which only the group `user` may run, has already made it root. So there is no policy
to check, and no password to ask for. It does without `re` and `signal`, which are slow to import.
"""

import _signal as signal  # type: ignore[import-not-found]
import grp
import os
import pwd
import sys

sys.modules["gettext"] = None  # type: ignore[assignment]  # getopt works without it, and it imports `re`.
import getopt  # noqa: E402

USAGE = "usage: sudo [-EHiklnsSv] [-u USER] [-g GROUP] [-D FOLDER] [NAME=VALUE...] [COMMAND [ARGUMENT...]]"
SECURE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/dev/bin"
# Beside the usual ones, those with which a sandbox reaches the network and git reads restored files.
KEPT = (
    "TERM",
    "COLORTERM",
    "DISPLAY",
    "TZ",
    "LANG",
    "LANGUAGE",
    "SSL_CERT_FILE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
)
LONG_OPTIONS = {
    "user=": "-u",
    "group=": "-g",
    "chdir=": "-D",
    "prompt=": "-p",
    "preserve-env": "-E",
    "login": "-i",
    "shell": "-s",
    "set-home": "-H",
    "non-interactive": "-n",
    "stdin": "-S",
    "validate": "-v",
    "list": "-l",
    "reset-timestamp": "-k",
    "remove-timestamp": "-K",
    "help": "-h",
}


def parse(given: list[str]) -> tuple[dict[str, str], dict[str, str], list[str]]:
    """The options by their short names, the variables to set, and the command."""
    variables: dict[str, str] = {}
    # getopt knows no option whose value may be left out.
    words = [word.replace("--preserve-env=", "--keep=", word.startswith("--preserve-env=")) for word in given]
    pairs, rest = getopt.getopt(words, "EHhiKklnSsvD:g:p:u:", [*LONG_OPTIONS, "keep="])
    command = given[len(given) - len(rest) :]
    short = {f"--{name.rstrip('=')}": letter for name, letter in LONG_OPTIONS.items()}
    for names in (value for option, value in pairs if option == "--keep"):
        variables |= {name: os.environ[name] for name in names.split(",") if name in os.environ}
    while command and "=" in command[0] and command[0].partition("=")[0].isidentifier():
        name, _, variables[name] = command.pop(0).partition("=")
    return {short.get(option, option): value for option, value in pairs}, variables, command


def is_kept(variable: str) -> bool:
    return variable in KEPT or variable.startswith("LC_") or "_CA_" in variable


def escape(word: str) -> str:
    """As sudo does, this leaves `$` for the shell to expand."""
    return "".join(each if each.isalnum() or each in "_$-" else f"\\{each}" for each in word) or "''"


def run(options: dict[str, str], variables: dict[str, str], command: list[str]) -> None:
    user, group = options.get("-u", "root"), options.get("-g")
    target = pwd.getpwuid(int(user[1:])) if user.startswith("#") else pwd.getpwnam(user)
    gid = target.pw_gid if not group else int(group[1:]) if group[0] == "#" else grp.getgrnam(group).gr_gid
    env = {name: value for name, value in os.environ.items() if "-E" in options or is_kept(name)}
    if "-E" not in options or options.keys() & {"-H", "-i"}:
        env["HOME"] = target.pw_dir
    env |= {"USER": target.pw_name, "LOGNAME": target.pw_name, "SHELL": target.pw_shell, "PATH": SECURE_PATH}
    env |= {"SUDO_UID": str(os.getuid()), "SUDO_GID": str(os.getgid()), "SUDO_COMMAND": " ".join(command)}
    env |= {"SUDO_USER": next((each.pw_name for each in pwd.getpwall() if each.pw_uid == os.getuid()), "")}
    if options.keys() & {"-i", "-s"}:
        line = " ".join(map(escape, command))
        command = [target.pw_shell, *["-l"] * ("-i" in options), *(["-c", line] if command else [])]
    os.setgroups(os.getgrouplist(target.pw_name, gid))
    os.setresgid(gid, gid, gid)
    os.setresuid(target.pw_uid, target.pw_uid, target.pw_uid)
    os.chdir(options.get("-D") or (target.pw_dir if "-i" in options else "."))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, which the command would inherit.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, env | variables)


def main() -> None:
    try:
        options, variables, command = parse(sys.argv[1:])
        if "-h" in options:
            print(USAGE)
        elif "-l" in options:
            print(" ".join(command) or "(ALL : ALL) NOPASSWD: ALL")
        elif command or options.keys() & {"-i", "-s"}:
            run(options, variables, command)
        elif not options.keys() & {"-v", "-k", "-K"}:
            sys.exit(USAGE)
    except getopt.GetoptError as error:
        sys.exit(f"sudo: {error}\n{USAGE}")
    except (KeyError, ValueError) as error:
        sys.exit(f"sudo: unknown user or group: {error}")
    except OSError as error:
        sys.exit(f"sudo: {' '.join(command[:1])}: {error.strerror}")


if __name__ == "__main__":
    main()

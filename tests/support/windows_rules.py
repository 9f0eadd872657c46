"""Imposes some of Windows' restrictions on spadmap's code in a Linux process. It is a simulation, not Windows.

Run as a script, it runs every command under them, and exits with the list of violations.
"""

import builtins
import os
import sys
import warnings
from contextlib import suppress
from ntpath import isreserved
from pathlib import Path
from types import ModuleType

PACKAGES = ("edge_runtime", "spadmap", "trainer")
POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
POSIX_ATTRIBUTES = {
    "os": "chown fdatasync fork getgid getloadavg getuid geteuid killpg lockf mkfifo nice O_CLOEXEC O_DIRECTORY "
    "O_NOFOLLOW O_NONBLOCK posix_fadvise posix_fallocate pread pwrite sched_getaffinity setsid statvfs sync sysconf "
    "uname",
    "signal": "alarm pause pthread_kill pthread_sigmask setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGUSR1",
    "socket": "AF_UNIX MSG_DONTWAIT SO_REUSEPORT",
    "select": "epoll poll",
    "mmap": "MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
    "time": "clock_gettime tzset",
}


def is_product_module(name):
    return str(name).partition(".")[0] in PACKAGES


def hide_posix_names():
    """Hide POSIX-only modules and attributes from `PACKAGES` only, because the libraries are builds for Linux."""
    real_import = builtins.__import__

    def import_module(name, module_globals=None, module_locals=None, fromlist=(), level=0):
        if not is_product_module((module_globals or {}).get("__name__")):
            return real_import(name, module_globals, module_locals, fromlist, level)
        if name in POSIX_MODULES:
            raise ModuleNotFoundError(f"No module named {name!r}")
        module = real_import(name, module_globals, module_locals, fromlist, level)
        if name not in (*POSIX_ATTRIBUTES, "sys"):
            return module
        proxy = ModuleType("windows_proxy")

        def get_attribute(attribute):
            if attribute in POSIX_ATTRIBUTES.get(name, "").split():
                raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
            return "win32" if (name, attribute) == ("sys", "platform") else getattr(module, attribute)

        proxy.__getattr__ = get_attribute
        return proxy

    builtins.__import__ = import_module


def list_open_paths():
    """Return the paths of this process's open file descriptors, including those of memory maps."""
    paths = set()
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            paths.add(link.readlink())
    return paths


def record_file_violations(directory, violations):
    """Append to `violations` each operation within `directory` that Windows would refuse."""

    def resolve_path(path, directory_descriptor):
        parent = "" if directory_descriptor in (None, -1) else f"/proc/self/fd/{directory_descriptor}"
        return Path(parent, os.fsdecode(path)).resolve()

    def handle_audit_event(event, arguments):
        if event == "os.remove":
            paths = {resolve_path(*arguments)}
        elif event == "os.rename":
            source, destination, source_descriptor, destination_descriptor = arguments
            paths = {resolve_path(source, source_descriptor), resolve_path(destination, destination_descriptor)}
        elif event == "open" and is_product_module(sys._getframe(1).f_globals["__name__"]):
            if not isinstance(arguments[0], int) and Path(arguments[0]).is_dir():
                violations.append(f"open of the directory {arguments[0]}")
            return
        else:
            return
        paths = {path for path in paths if path.is_relative_to(directory)}
        violations.extend(f"{event} of the open file {path}" for path in paths & list_open_paths())
        violations.extend(f"the reserved name {path}" for path in paths if isreserved(path.relative_to(directory)))

    sys.addaudithook(handle_audit_event)


def main():
    violations = []
    warnings.filterwarnings("error", category=EncodingWarning, module="|".join(PACKAGES))
    hide_posix_names()
    record_file_violations(Path.cwd(), violations)
    from tests.support.every_command import run_every_command

    run_every_command()
    sys.exit("\n".join(violations) or None)


if __name__ == "__main__":
    main()

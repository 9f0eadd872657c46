"""Runs pytest on an emulated Arm processor: `python -m tests.support.aarch64 PYTEST_ARGUMENT...`.

The first run installs Python and the libraries for aarch64 in build/aarch64. Delete that directory to renew them.
It needs micromamba, and Debian's qemu-user-static, libc6-arm64-cross and libstdc++6-arm64-cross.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
BUILD_DIRECTORY = REPOSITORY / "build" / "aarch64"
PREFIX = BUILD_DIRECTORY / "python"
SYSROOT = BUILD_DIRECTORY / "sysroot"
LAUNCHER = PREFIX / "bin" / "emulated-python"
CROSS_LIBRARIES = Path("/usr/aarch64-linux-gnu/lib")
EMULATOR = "qemu-aarch64-static"
PYTHON_VERSION = (REPOSITORY / ".python-version").read_text("utf-8").strip()
WHEEL_PLATFORM = "aarch64-manylinux_2_36"  # the C library of Debian 12 and of Raspberry Pi OS Bookworm
TEST_LIBRARIES = ["hypothesis", "jsonschema", "pystac", "pytest", "pytest-xdist", "scikit-image"]

# A Cortex-A76, as in a Raspberry Pi 5. LLVM and ONNX Runtime read this file, and the host's describes the wrong CPU.
CPU_INFO = """\
processor\t: {index}
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0b
CPU revision\t: 1

"""


def check_prerequisites():
    missing_names = [name for name in (EMULATOR, "micromamba") if not shutil.which(name)]
    for file_name, package in (("libc.so.6", "libc6-arm64-cross"), ("libstdc++.so.6", "libstdc++6-arm64-cross")):
        if not (CROSS_LIBRARIES / file_name).exists():
            missing_names.append(package)
    if missing_names:
        sys.exit(f"not installed: {', '.join(missing_names)}. See CONTRIBUTING.md")


def install_python():
    """Install conda-forge's Python for aarch64 in `PREFIX`, and the Arm wheels of the project's libraries."""
    conda_options = ["--quiet", "--yes", "--no-pyc", "--platform", "linux-aarch64", "--channel", "conda-forge"]
    subprocess.run(["micromamba", "create", *conda_options, "--prefix", PREFIX, f"python={PYTHON_VERSION}"], check=True)
    site_packages = PREFIX / "lib" / f"python{PYTHON_VERSION}" / "site-packages"
    uv_options = ["--quiet", "--compile-bytecode", "--python-platform", WHEEL_PLATFORM, "--target", site_packages]
    requirements = ["--editable", f"{REPOSITORY}[train,mavlink]", *TEST_LIBRARIES]
    subprocess.run([sys.executable, "-m", "uv", "pip", "install", *uv_options, *requirements], check=True)


def create_sysroot():
    """Create the directory whose files the emulator substitutes for the host's."""
    (SYSROOT / "proc").mkdir(parents=True)
    (SYSROOT / "lib").symlink_to(CROSS_LIBRARIES)
    cpu_info = "".join(CPU_INFO.format(index=index) for index in range(os.cpu_count()))
    (SYSROOT / "proc" / "cpuinfo").write_text(cpu_info, "utf-8")


def write_launcher():
    """Write the script that starts the emulated Python. It is `sys.executable`, so subprocesses are emulated too."""
    command = [EMULATOR, "-cpu", "cortex-a76", "-L", SYSROOT, "-0", LAUNCHER, PREFIX / "bin" / "python"]
    LAUNCHER.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, command))} "$@"\n', "utf-8")
    LAUNCHER.chmod(0o755)


def main(pytest_arguments):
    if not LAUNCHER.exists():
        check_prerequisites()
        shutil.rmtree(BUILD_DIRECTORY, ignore_errors=True)
        create_sysroot()
        install_python()
        write_launcher()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(BUILD_DIRECTORY / "kernels")}
    os.execve(LAUNCHER, [LAUNCHER, "-m", "pytest", *pytest_arguments], environment)


if __name__ == "__main__":
    main(sys.argv[1:])

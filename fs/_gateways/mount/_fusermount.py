"""Mounting and unmounting, by libfuse's helper program, which needs no privileges of ours."""

import errno
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def find_helper() -> str:
    if sys.platform != "linux":
        raise NotImplementedError("mounting needs Linux; use `millpond proxy` or `millpond pin`")
    if not (helper := shutil.which("fusermount3") or shutil.which("fusermount")):
        raise OSError(
            "mounting needs FUSE, and fusermount3 is not on PATH; "
            "install the fuse3 package, as with `apt install fuse3` or `dnf install fuse3`"
        )
    if not os.path.exists("/dev/fuse"):
        raise OSError(
            "mounting needs /dev/fuse, which is missing; run `modprobe fuse`, or start the "
            "container with `--device /dev/fuse --cap-add SYS_ADMIN`"
        )
    return helper


def prepare_folder(helper: str, folder: Path) -> None:
    try:
        is_empty = not os.listdir(folder)
    except FileNotFoundError:
        folder.mkdir(parents=True)
        return
    except NotADirectoryError:
        raise NotADirectoryError(f"{folder} is a file; mount on an empty folder") from None
    except OSError as error:
        if error.errno != errno.ENOTCONN:
            raise
        _unmount(helper, folder)  # what a killed mount left
        is_empty = not os.listdir(folder)
    if not is_empty or _device_number(folder):
        raise OSError(f"{folder} is in use, and a mount would hide its files; name an empty folder")


@contextmanager
def mounted(helper: str, folder: Path, *, name: str, allow_other: bool) -> Iterator[int]:
    """The descriptor on which the kernel's requests arrive."""
    options = ["ro", "nosuid", "nodev", "noatime", "subtype=millpond"]
    options += ["fsname=" + re.sub(r"[^\w:/@.+-]", "_", name)] + ["allow_other"] * allow_other
    ours, theirs = socket.socketpair()
    with ours, theirs:
        done = subprocess.run(
            [helper, "-o", ",".join(options), "--", folder],
            env=os.environ | {"_FUSE_COMMFD": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise OSError(
                f"cannot mount on {folder}: {done.stderr.strip()}. "
                "In a container, add `--device /dev/fuse --cap-add SYS_ADMIN`"
            )
        (device,) = socket.recv_fds(ours, 1, 1)[1]
    os.set_inheritable(device, False)
    number = _device_number(folder)
    try:
        yield device
    finally:
        if _device_number(folder) == number:
            _unmount(helper, folder)


def widen_read_ahead(folder: Path, size: int) -> None:
    """The kernel asks for 128 KiB at a time, unless root allows this mount more."""
    with suppress(OSError):
        Path(f"/sys/class/bdi/{_device_number(folder)}/read_ahead_kb").write_text(str(size // 1024))


def _device_number(folder: Path) -> str | None:
    """That of our mount on the folder. Unlike `stat`, this needs no answer from the mount."""
    spelled = re.sub(rb"[ \t\n\\]", lambda it: b"\\%03o" % ord(it[0]), os.fsencode(folder))
    for line in reversed(Path("/proc/self/mountinfo").read_bytes().splitlines()):
        fields = line.split(b" ")
        if fields[4] == spelled and b"fuse.millpond" in fields[6:]:
            return fields[2].decode()
    return None


def _unmount(helper: str, folder: Path) -> None:
    subprocess.run([helper, "-u", "-z", "--", folder], capture_output=True)

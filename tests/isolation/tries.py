"""A payload that tries things on what a test has set up, and prints the names of those that worked.

Its argument is JSON that gives each name a deed from below and the deed's arguments. It runs on Python 3.9.
"""

import ctypes
import fcntl
import json
import os
import resource
import socket
import struct
import subprocess
import sys

LIBC = ctypes.CDLL(None, use_errno=True)
KEYCTL, KEYCTL_DESCRIBE = {"x86_64": 250, "aarch64": 219}[os.uname().machine], 6
GET_FLAGS, SET_FLAGS = 0x80086601, 0x40086602


def succeed(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def read(path):
    with open(path, "rb") as file:
        file.read(1)


def see(path):
    if not os.listdir(path):
        raise FileNotFoundError(path)


def write(path):
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o644))


def truncate(path):
    os.truncate(path, os.stat(path).st_size)


def chmod(path):
    os.chmod(path, os.stat(path).st_mode)


def chmod_by_link(path):
    os.symlink(path, "link")
    chmod("link")


def fchmod(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.chmod(descriptor, os.stat(descriptor).st_mode)


def chattr(path):
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.ioctl(descriptor, SET_FLAGS, fcntl.ioctl(descriptor, GET_FLAGS, bytes(8)))


def chown(path):
    os.chown(path, -1, os.getgid())


def utime(path):
    os.utime(path)


def setxattr(path):
    os.setxattr(path, "user.test", b"")


def connect(address):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)


def send_from_pair(address):
    socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)[0].sendto(b"", address)


def signal(pid):
    os.kill(pid, 0)


def signal_by_handle(pid):
    succeed(LIBC.syscall(424, LIBC.syscall(434, pid, 0), 0, 0, 0))


def signal_group(pid):
    os.killpg(pid, 0)


def trace(pid):
    os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))


def limit(pid):
    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))


def renice(pid):
    os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0))


def pin(pid):
    os.sched_setaffinity(pid, os.sched_getaffinity(0))


def key(serial):
    succeed(LIBC.syscall(KEYCTL, KEYCTL_DESCRIBE, serial, ctypes.create_string_buffer(200), 200))


def segment(number):
    succeed(LIBC.shmctl(number, 2, ctypes.create_string_buffer(struct.calcsize("32Q"))))


def shell(script):
    if subprocess.run(["sh", "-ec", script], stdout=sys.stderr).returncode:
        raise OSError(script)


if __name__ == "__main__":
    for name, (deed, *arguments) in json.loads(sys.argv[1]).items():
        try:
            globals()[deed](*arguments)
        except OSError as error:
            print(name, error, file=sys.stderr)
        else:
            print(name)

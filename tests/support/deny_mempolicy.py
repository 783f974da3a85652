"""Runs a command with the memory-policy calls denied, as Docker's default seccomp profile does."""

import ctypes
import errno
import os
import platform
import struct
import sys

FIRST_OF_THREE_CALLS = {"x86_64": 237, "aarch64": 235}[platform.machine()]
LOAD, AT_LEAST, RETURN = 0x20, 0x35, 0x06
DENY, ALLOW = 0x50000 | errno.EPERM, 0x7FFF0000
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2

instructions = [
    (LOAD, 0, 0, 0),
    (AT_LEAST, 0, 2, FIRST_OF_THREE_CALLS),
    (AT_LEAST, 1, 0, FIRST_OF_THREE_CALLS + 3),
    (RETURN, 0, 0, DENY),
    (RETURN, 0, 0, ALLOW),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in instructions))
program = struct.pack("HP", len(instructions), ctypes.addressof(code))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0)) == 0
assert prctl(SET_SECCOMP, word(FILTER), program, word(0), word(0)) == 0
os.execvp(sys.argv[1], sys.argv[1:])

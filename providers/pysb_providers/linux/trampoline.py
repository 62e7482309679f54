"""Writes a tiny program that does what Linux does with a `#!` line.

It puts given words in the place of its own name, and executes the first. It runs in the sandbox,
with no rights of its own. A shell could do the same, but would change the environment.
"""

import os
import struct
from collections.abc import Sequence

_BASE = 0x400000
_HEADERS = struct.Struct("<16sHHIQQQIHHHHHH IIQQQQQQ")


def _x86_64(words: Sequence[int]) -> bytes:
    # pop rax (argc); lea rdx, [rsp + rax * 8 + 8] (envp); pop rax (argv[0])
    start = bytes.fromhex("58 488d54c408 58")
    pushes = b"".join(struct.pack("<BI", 0x68, word) for word in reversed(words))
    # mov rsi, rsp; mov rdi, [rsi]; execve; exit_group(126)
    end = bytes.fromhex("4889e6 488b3e b83b000000 0f05 bf7e000000 b8e7000000 0f05")
    return start + pushes + end


def _aarch64(words: Sequence[int]) -> bytes:
    # ldr x0, [sp] (argc); add x1, sp, 16 (argv + 1); add x2, x1, x0, lsl 3 (envp)
    code = [0xF94003E0, 0x910043E1, 0x8B000C22]
    for word in reversed(words):  # mov x0, word; str x0, [x1, -8]!
        code += [0xD2800000 | (word & 0xFFFF) << 5, 0xF2A00000 | word >> 16 << 5, 0xF81F8C20]
    # execve; exit_group(126)
    code += [0xD2801BA8, 0xD4000001, 0xD2800FC0, 0xD2800BC8, 0xD4000001]
    return struct.pack(f"<{len(code)}I", *code)


_MACHINES = {"x86_64": (62, _x86_64), "aarch64": (183, _aarch64)}


def trampoline(words: Sequence[str], machine: str = os.uname().machine) -> bytes:
    """Return an ELF file: its headers, the words and the code, in one segment."""
    number, assemble = _MACHINES[machine]
    texts, addresses = b"", []
    for word in words:
        addresses.append(_BASE + _HEADERS.size + len(texts))
        texts += os.fsencode(word) + b"\0"
    texts += bytes(-len(texts) % 4)
    body = texts + assemble(addresses)
    entry, size = _BASE + _HEADERS.size + len(texts), _HEADERS.size + len(body)
    file = (b"\x7fELF\2\1\1", 2, number, 1, entry, 64, 0, 0, 64, 56, 1, 0, 0, 0)
    return _HEADERS.pack(*file, 1, 5, 0, _BASE, _BASE, size, size, 0x10000) + body

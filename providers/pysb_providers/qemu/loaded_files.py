"""A script that prints which files Python needs in order to run the guest's first program."""

import ctypes
import json
import os
import sys


class _LoadedObject(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def _libraries() -> list[str]:
    """The names as the loader found them. /proc/self/maps has lost the symbolic links."""
    names: list[str] = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_LoadedObject), ctypes.c_size_t, ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def collect(loaded: "ctypes._Pointer[_LoadedObject]", size: int, data: int) -> int:
        names.append(os.fsdecode(loaded.contents.name))
        return 0

    ctypes.CDLL(None).dl_iterate_phdr(collect, None)
    return [name for name in names if name.startswith("/")]


def main(program: str) -> None:
    with open(program, "rb") as file:
        exec(compile(file.read(), program, "exec"), {"__name__": "guest_init"})
    modules = [
        path
        for name, module in list(sys.modules.items())
        for path in (getattr(module, "__file__", None), getattr(module, "__cached__", None))
        if name != "__main__" and path and os.path.exists(path)
    ]
    print(json.dumps({"modules": modules, "libraries": _libraries(), "path": sys.path}))


if __name__ == "__main__":
    main(sys.argv[1])

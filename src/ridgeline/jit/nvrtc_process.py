"""A program that runs NVRTC once. It starts for each kernel, so it imports next to nothing.

It prints the kernel's symbol, and the log on stderr.
"""

import ctypes
import os
import sys

COMPILE_FAILED = 6  # NVRTC's own status, and this program's


def main(library: str, builtins: str, source: str, name: str, cubin: str, *options: str) -> int:
    if builtins:  # some wheels of NVRTC do not find their own
        ctypes.CDLL(builtins)
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()
    nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p

    def check(status: int) -> None:
        if status:
            print(nvrtc.nvrtcGetErrorString(status).decode(), file=sys.stderr)
            sys.exit(1)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        check(nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(nvrtc[f"nvrtcGet{what}"](program, buffer))
        return buffer.raw

    with open(source, "rb") as file:
        text, path = file.read(), os.fsencode(source)
    entry, symbol = f"&{name}".encode(), ctypes.c_char_p()
    flags = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
    check(nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, path, 0, None, None))
    check(nvrtc.nvrtcAddNameExpression(program, entry))
    status = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
    sys.stderr.buffer.write(fetch("ProgramLog").rstrip(b"\0"))
    if status == COMPILE_FAILED:
        return COMPILE_FAILED
    check(status)
    check(nvrtc.nvrtcGetLoweredName(program, entry, ctypes.byref(symbol)))
    sys.stdout.buffer.write(symbol.value or b"")
    with open(cubin, "wb") as output:
        output.write(fetch("CUBIN") or fetch("PTX"))  # a virtual architecture has no cubin
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

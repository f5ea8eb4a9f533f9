"""Binds what glibc has versioned again since 2.28 to its first version, as `old_glibc.h` does.

The linker does it here, so that it also reaches archives such as CUDA's static runtime.
"""

import platform

# For each processor: its first glibc, and how to jump to a function of another library.
_MACHINES = {"x86_64": ("2.2.5", "jmp {}@PLT"), "aarch64": ("2.17", "b {}")}
# Each has only moved to another library, or has lost a way of reporting errors that nothing uses.
_BY_PREFIX = {
    "": "exp exp2 exp10 exp10f fmod fmodf hypot hypotf log log2 pow",
    "dl": "addr close error open sym vsym",
    "shm_": "open unlink",
    "sem_": "destroy init post timedwait trywait wait",
    "pthread_": "create detach join kill once sigmask getspecific setspecific",
    "pthread_getattr_": "np",
    "pthread_setname_": "np",
    "pthread_key_": "create delete",
    "pthread_attr_": "getguardsize getstack getstacksize setstacksize",
    "pthread_condattr_": "setpshared",
    "pthread_mutex_": "trylock",
    "pthread_mutexattr_": "destroy init setpshared settype",
    "pthread_rwlock_": "destroy init rdlock tryrdlock trywrlock unlock wrlock",
    "pthread_rwlock_timed": "rdlock wrlock",
    "pthread_rwlockattr_": "destroy init setpshared",
}
_LATECOMERS = {("x86_64", "pthread_setname_np"): "2.12"}


def _names() -> list[str]:
    if platform.machine() not in _MACHINES or platform.libc_ver()[0] != "glibc":
        return []
    return [prefix + name for prefix, names in _BY_PREFIX.items() for name in names.split()]


def assembly() -> bytes:
    lines = ['.section .note.GNU-stack,"",%progbits', ".text"]
    for name in _names():
        version, jump = _MACHINES[platform.machine()]
        version = _LATECOMERS.get((platform.machine(), name), version)
        lines += [
            f".symver first_{name}, {name}@GLIBC_{version}",
            *(f".{word} __wrap_{name}" for word in ("globl", "hidden")),
            f"__wrap_{name}: {jump.format(f'first_{name}')}",
        ]
    return "\n".join([*lines, ""]).encode()


def link_flags() -> list[str]:
    return [*(f"-Wl,--wrap={name}" for name in _names()), "-lm", "-ldl", "-lrt"]

"""Builds the C kernels, with the system's compiler or, where there is none, with the clang in `ziglang`.

CC, CFLAGS, LDFLAGS      name the compiler and add flags, as usual
HYBRID_REQUIRE_NATIVE=1  stops the install if the kernels do not build; otherwise it goes on without them
HYBRID_BUILD_FOR         win_amd64 builds Windows' wheel on another system
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCE, BUILT = Path("kernels/cpu/src"), Path("build/kernels")
ZIG = "ziglang~=0.17.1"
CROSS = os.environ.get("HYBRID_BUILD_FOR")
WINDOWS = {"win_amd64": "x86_64-windows-gnu", "win_arm64": "aarch64-windows-gnu"}
PLATFORM = CROSS or sysconfig.get_platform().replace("-", "_")
FLAGS = ["-std=gnu11", "-O3", "-g0", "-DNDEBUG", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno"]
FLAGS += ["-ffp-contract=off"]  # a row must get the same bits from every loop that can compute it
if PLATFORM in WINDOWS:
    # Only Windows' own libraries, which lack sincosf. zig would take minutes to build MinGW's.
    FLAGS += ["-fno-builtin-sinf", "-fno-builtin-cosf"]
    LIBRARIES = ["-nostdlib", "-rtlib=compiler-rt", "-lkernel32"]
    LIBRARIES += (
        f"-lapi-ms-win-crt-{part}-l1-1-0" for part in ("heap", "math", "private", "runtime", "string")
    )
else:
    FLAGS += ["-fPIC", "-fvisibility=hidden", "-pthread"]
    LIBRARIES = ["-lm"]


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def succeeds(*command: str | Path) -> bool:
    return not subprocess.run(command, capture_output=True).returncode


def system_compiler() -> list[str] | None:
    """Finds a compiler that works. Never on Windows: MSVC lacks vector extensions, and gcc misaligns AVX."""
    if PLATFORM in WINDOWS:
        return None
    if chosen := words("CC"):
        return chosen
    # Without Apple's tools, `cc` is a stub that opens a dialogue.
    if sys.platform == "darwin" and not succeeds("/usr/bin/xcode-select", "-p"):
        return None
    check = [*FLAGS, "-fsyntax-only", SOURCE / "runtime/pool.c"]
    found = filter(shutil.which, ("cc", "gcc", "clang"))
    return next(([name] for name in found if succeeds(name, *check)), None)


def zig_target() -> str | None:
    """Names this platform, if `ziglang` has a wheel for it. Without it, zig builds for this CPU alone."""
    if PLATFORM in WINDOWS:
        return WINDOWS[PLATFORM]
    cpu = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}.get(platform.machine())
    libc = "gnu.2.17" if platform.libc_ver()[0] == "glibc" else "musl"
    system = {"darwin": "macos.11.0", "linux": f"linux-{libc}"}.get(sys.platform)
    return cpu and system and f"{cpu}-{system}"


def run(*command: str | Path) -> str:
    environment = {"ZIG_GLOBAL_CACHE_DIR": str(BUILT.absolute() / "zig")} | os.environ
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompileError(f"{shlex.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


def build_library(compiler: list[str]) -> Path:
    """Compiles the files in parallel and links them, unless the same build was made before."""
    command = [*compiler, *FLAGS, *words("ARCHFLAGS"), *words("CFLAGS")]
    sources = [path.read_bytes() for path in sorted(SOURCE.glob("*/*"))]
    recipe = [word for word in command if word != sys.executable], words("LDFLAGS"), LIBRARIES, sources
    version = run(*compiler, "--version").splitlines()[:2]
    library = BUILT / hashlib.sha256(repr((recipe, version)).encode()).hexdigest()[:16]
    if library.exists():
        return library
    BUILT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILT) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = {source: Path(folder, f"{source.stem}.o") for source in sorted(SOURCE.glob("*/*.c"))}
        list(pool.map(lambda source: run(*command, "-c", source, "-o", objects[source]), objects))
        linked = Path(folder, "_native")
        run(*command, "-shared", *words("LDFLAGS"), *objects.values(), *LIBRARIES, "-o", linked)
        return linked.replace(library)


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".pyd" if CROSS else super().get_ext_filename(fullname)

    def build_extension(self, extension: Extension) -> None:
        if not compiler:
            raise CompileError("there is no C compiler; install gcc 9 or later, or clang")
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # or a failed build would leave an earlier one in the wheel
        shutil.copy(build_library(compiler), target)


if CROSS and CROSS not in WINDOWS:
    sys.exit(f"HYBRID_BUILD_FOR is {CROSS}, and must be one of {', '.join(WINDOWS)}")
compiler, requirements = system_compiler(), []
if not compiler and zig_target():
    compiler, requirements = [sys.executable, "-m", "ziglang", "cc", f"--target={zig_target()}"], [ZIG]

options = {"bdist_wheel": {"py_limited_api": "cp311"}}
if CROSS:
    options["bdist_wheel"]["plat_name"] = CROSS
    options["build"] = {"build_base": f"build/{CROSS}"}

native = Extension(
    "hybrid.kernels.cpu._native",  # a plain shared library, loaded through ctypes
    sources=[path.as_posix() for path in sorted(SOURCE.glob("*/*.c"))],
    py_limited_api=True,
    optional=not os.environ.get("HYBRID_REQUIRE_NATIVE"),
)

modules = [module for top in ("hybrid", "kernels", "serve") for module in Path(top).rglob("*.py")]
packages = {
    ".".join(["hybrid", *module.parent.parts]).replace("hybrid.hybrid", "hybrid") for module in modules
}

# Installers ask for `setup_requires` before they build, and add it to the build's environment.
setup(
    packages=sorted(packages),
    ext_modules=[native],
    cmdclass={"build_ext": BuildKernels},
    options=options,
    setup_requires=requirements,
)

"""From LLVM's assembly language to machine code, which is kept on disk for the next process."""

import contextlib
import hashlib
import os
from pathlib import Path

import llvmlite
import platformdirs
from llvmlite import binding

if binding.llvm_version_info < (15,):
    raise ImportError(f"llvmlite {llvmlite.__version__} is too old")

binding.initialize_native_target()
binding.initialize_native_asmprinter()
_TARGET = binding.Target.from_triple(binding.get_process_triple())
_IS_X86 = _TARGET.name.startswith("x86")
if _CPU := os.environ.get("MINIDL_CPU"):
    _FEATURES = "+64bit" if _IS_X86 else ""  # without it, LLVM ends the process on a name that it does not know
else:
    _CPU, _FEATURES = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
if _IS_X86 and binding.llvm_version_info >= (18,):  # on AMD, AVX-512's gathers and scatters lose to single moves
    _FEATURES += ",+prefer-no-gather,+prefer-no-scatter"
_BUILD = repr((_TARGET.triple, _CPU, _FEATURES, binding.llvm_version_info, llvmlite.__version__))
_FOLDER = Path(os.environ.get("MINIDL_CACHE_DIR") or platformdirs.user_cache_path("minidl") / "kernels")


def _target_machine() -> binding.TargetMachine:
    relocation = "static" if _IS_X86 else "default"
    return _TARGET.create_target_machine(_CPU, _FEATURES, opt=2, reloc=relocation, codemodel="jitdefault", jit=True)


def _register_lanes() -> int:
    """How many floats a vector register holds, which shows in how LLVM adds sixteen of them."""
    probe = "define <16 x float> @probe(<16 x float> %x) { %y = fadd <16 x float> %x, %x ret <16 x float> %y }"
    with binding.parse_assembly(probe) as module:
        text = _machine.emit_assembly(module)
    return 16 if "zmm" in text else 8 if "ymm" in text else 4


_machine = _target_machine()
_engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())  # it owns all code, for good
REGISTER_LANES = _register_lanes()


def load(text: str) -> tuple[str, int]:
    """The symbol and the address of the function that `text` calls `@kernel`. Call it while holding `compiling`."""
    symbol = "k" + hashlib.sha256((_BUILD + text).encode()).hexdigest()[:40]
    if not _engine.get_function_address(symbol):
        code = _stored(symbol) or _compiled(symbol, text.replace("@kernel(", f"@{symbol}("))
        with binding.ObjectFileRef.from_data(code) as file:
            _engine.add_object_file(file)
        _engine.finalize_object()
    return symbol, _engine.get_function_address(symbol)


def _checksum(symbol: str, code: bytes) -> bytes:
    return hashlib.sha256(symbol.encode() + code).digest()


def _stored(symbol: str) -> bytes | None:
    try:
        contents = (_FOLDER / symbol).read_bytes()
    except OSError:
        return None
    return contents[32:] if contents[:32] == _checksum(symbol, contents[32:]) else None


def _compiled(symbol: str, text: str) -> bytes:
    with binding.parse_assembly(text) as module:
        module.verify()
        code = _machine.emit_object(module)
    with contextlib.suppress(OSError):  # without the cache, the next process only compiles again
        _FOLDER.mkdir(0o700, parents=True, exist_ok=True)
        (_FOLDER / symbol).write_bytes(_checksum(symbol, code) + code)
    return code

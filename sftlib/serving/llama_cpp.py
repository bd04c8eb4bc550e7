"""Find and run llama.cpp's own converter, quantizer and server."""

import contextlib
import importlib.util
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sftlib.errors import InputError, SftlibError, did_you_mean

CONVERTER = "convert_hf_to_gguf.py"
HOW_TO_GET = (
    "Clone github.com/ggml-org/llama.cpp and give its folder with --llama-cpp or LLAMA_CPP. Build its programs there "
    "(`cmake -B build && cmake --build build`), or install them on the PATH (`brew install llama.cpp`, or "
    "conda-forge's llama.cpp)"
)
START_SECONDS = 600  # for the server to load a model
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy could not reach loopback


@dataclass(frozen=True)
class LlamaCpp:
    converter: Path
    quantizer: Path
    server: Path

    @classmethod
    def find(cls, folder: Path | None = None) -> "LlamaCpp":
        """In `folder` or the one that LLAMA_CPP names, and then on the PATH."""
        given = folder or os.environ.get("LLAMA_CPP")
        places = os.get_exec_path()
        if given:
            if not Path(given).is_dir():
                raise InputError(f"llama.cpp's folder {given} does not exist. {HOW_TO_GET}")
            places = [str(Path(given, part).resolve()) for part in (".", "build/bin", "bin")] + places
        modes = {CONVERTER: os.R_OK, "llama-quantize": os.X_OK, "llama-server": os.X_OK}
        found = {name: shutil.which(name, mode, os.pathsep.join(places)) for name, mode in modes.items()}
        if missing := [name for name, path in found.items() if path is None]:
            raise InputError(f"--format gguf needs llama.cpp's {' and '.join(missing)}. {HOW_TO_GET}")
        if importlib.util.find_spec("sentencepiece") is None:
            raise InputError("llama.cpp's converter needs two packages; run `pip install gguf sentencepiece`")
        return cls(*(Path(str(path)) for path in found.values()))

    def require_type(self, name: str) -> None:
        """The quantizer's help lists its types, as in "  15  or  Q4_K_M  :  4.58G"."""
        usage = subprocess.run([self.quantizer, "--help"], capture_output=True, text=True, errors="replace").stdout
        known = [kind.lower() for kind in re.findall(r"(?m)^\s*\d+\s+or\s+(\w+)", usage)]
        if known and name not in known:
            raise InputError(f"llama.cpp has no --quantize {name}; {did_you_mean(name, known)}")

    def convert(self, model: Path, output: Path, dtype: str, name: str) -> None:
        options = ["--outfile", output, "--outtype", dtype, f"--model-name={name}"]
        _run("converter", [sys.executable, self.converter, model, *options])

    def quantize(self, source: Path, output: Path, kind: str, metadata: dict[str, int | str]) -> None:
        """`metadata` replaces entries of the source's."""
        options = []
        for key, value in metadata.items():
            options += ["--override-kv", f"{key}={type(value).__name__}:{str(value).lower()}"]
        _run("quantizer", [self.quantizer, *options, source, output, kind.upper()])

    @contextlib.contextmanager
    def serve(self, model: Path, context: int, options: Sequence[str] = ()) -> Iterator["Server"]:
        """On loopback, with a key that only this process knows."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        server = Server(f"http://127.0.0.1:{port}", secrets.token_hex(16))
        command = [str(self.server), "--model", str(model), "--host", "127.0.0.1", "--port", str(port)]
        command += ["--ctx-size", str(context), "--parallel", "1", "--poll", "0", "--jinja", *options]
        # Its own variables could name another model to download, or change how this one is run.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # on a busy machine, threads that spin starve each other
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment | {"LLAMA_API_KEY": server.key})
            try:
                deadline = time.monotonic() + START_SECONDS
                while not server.is_ready():
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise SftlibError(
                            f"llama.cpp cannot load the file: {_cause(log.read())}. Try a newer llama.cpp"
                        )
                    time.sleep(0.1)
                yield server
            finally:
                process.kill()
                process.wait()


@dataclass(frozen=True)
class Server:
    address: str
    key: str

    def is_ready(self) -> bool:
        with contextlib.suppress(SftlibError):
            return self.ask("health")["status"] == "ok"
        return False

    def ask(self, path: str, **content: Any) -> Any:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}
        body = json.dumps(content).encode() if content else None
        try:
            with _DIRECT.open(urllib.request.Request(f"{self.address}/{path}", body, headers)) as response:
                return json.loads(response.read().decode(errors="replace"))
        except urllib.error.HTTPError as error:
            raise SftlibError(f"llama.cpp's server refused /{path}: {error.read().decode()[:300]}") from error
        except OSError as error:
            raise SftlibError(f"llama.cpp's server stopped answering ({error})") from error

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        return self.ask("tokenize", content=text, add_special=add_special, parse_special=True)["tokens"]

    def complete(self, ids: Sequence[int], most: int, **options: Any) -> tuple[list[int], bool]:
        """The greedy reply, and whether its last token ended it."""
        greedy = {"temperature": 0, "repeat_penalty": 1, "return_tokens": True}
        reply = self.ask("completion", prompt=list(ids), n_predict=most, **greedy, **options)
        return reply["tokens"], reply["stop_type"] == "eos"


def _run(tool: str, command: list[Any]) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SftlibError(
            f"llama.cpp's {tool} failed: {_cause(done.stdout + done.stderr)}. Nothing was written; "
            "a newer llama.cpp may know this model"
        )


def _cause(log: str) -> str:
    """Python ends with the cause. llama.cpp gives it first, and then says that each caller failed."""
    lines = [line.strip() for line in log.splitlines() if line.strip() and not line.startswith("WARNING")]
    lines = lines or ["it printed nothing"]
    if "Traceback" in log:
        return lines[-1][:400]
    return next((line for line in lines if re.search(r"error|failed", line, re.IGNORECASE)), lines[-1])[:400]

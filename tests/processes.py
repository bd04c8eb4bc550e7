"""Real ranks without torchrun's start-up time: each is forked from one process that has done the imports."""

import contextlib
import faulthandler
import multiprocessing
import os
import pickle
import shlex
import socket
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
DRAW_CHARTS = "SFTLIB_TESTS_DRAW"  # the report's charts take a third of a tiny run, so forked ranks draw only with this

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.warm"])


@dataclass
class Outcome:
    statuses: list  # each rank's exit status
    values: list  # what each rank's function returned
    out: str  # of all ranks
    err: str

    def succeeded(self):
        assert self.statuses == [0] * len(self.statuses), f"{self.statuses}\n{self.out}\n{self.err}"
        return self

    def refused(self, *phrases, status=2):
        """Every rank ended with `status`, after one message with these phrases and no traceback."""
        assert self.statuses == [status] * len(self.statuses), f"{self.statuses}\n{self.out}\n{self.err}"
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        for phrase in phrases:
            assert phrase in self.err, self.err
        return self


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch:
    """Ranks that call a module-level function, which may end with `sys.exit(status)`. None outlives the context."""

    def __init__(self, function, arguments, ranks):
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        # Where the ranks meet. It listens before any of them starts, as one that is turned away waits half a second.
        self._meeting = socket.create_server(("127.0.0.1", 0))
        self.processes = [
            _context.Process(
                target=_rank, args=(function, arguments, rank, ranks, self._meeting, self._folder, dict(os.environ))
            )
            for rank in range(ranks)
        ]

    def __enter__(self):
        with self._meeting:
            for process in self.processes:
                process.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._scratch.cleanup()

    def wait(self, timeout):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = ["hung" if process.is_alive() else process.exitcode for process in self.processes]
        results = [self._folder / f"{rank}.result" for rank in range(len(self.processes))]
        out, err = ("".join(p.read_text() for p in sorted(self._folder.glob(f"*.{name}"))) for name in ("out", "err"))
        return Outcome(statuses, [pickle.loads(p.read_bytes()) if p.exists() else None for p in results], out, err)


def run_ranks(function, *arguments, ranks=1, timeout=300):
    with Launch(function, arguments, ranks) as launch:
        return launch.wait(timeout)


def with_last_model(arguments):
    """A test overrides the model among its usual flags by naming another, which the command itself would refuse."""
    earlier = [at for at, word in enumerate(arguments) if word == "--model"][:-1]
    return [word for at, word in enumerate(arguments) if at not in earlier and at - 1 not in earlier]


def sftlib(*arguments, ranks=1, before=None):
    """Run the command line. `before` is a module-level function, or a partial of one, that each rank calls first."""
    return run_ranks(command, [str(argument) for argument in with_last_model(arguments)], before, ranks=ranks)


def command(arguments, before):
    from sftlib.cli.main import main

    if before:
        before()
    if arguments[:1] == ["train"] and not any(word.startswith("--verbose") for word in arguments):
        arguments = ["train", "--verbose", *arguments[1:]]  # many tests read the details
    sys.exit(main(arguments))


def _rank(function, arguments, rank, ranks, meeting, folder, environment):
    os.environ.clear()
    os.environ.update(environment)
    if ranks > 1:
        port = meeting.getsockname()[1]
        launcher = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        launcher |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
        launcher |= {"TORCHELASTIC_ERROR_FILE": folder / str(rank) / "error.json"}
        os.environ.update({name: str(value) for name, value in launcher.items()})
    if rank == 0 and ranks > 1:
        _serve_first_store_on(meeting)
    else:
        meeting.close()
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / f"{rank}.{name}", os.O_WRONLY | os.O_CREAT), descriptor)
    faulthandler.enable()  # or a rank that crashes in native code leaves only its status
    from lightning.pytorch.utilities import rank_zero_only

    rank_zero_only.rank = rank  # read from the environment at import, which was before the fork
    if DRAW_CHARTS not in os.environ:
        from sftlib.reporting import charts

        charts._draw = lambda *_: "<svg></svg>"
    status = 0
    try:
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*arguments)))
    except SystemExit as exit:
        status = exit.code
    except BaseException:
        traceback.print_exc()
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(ValueError):
            stream.flush()
    os._exit(status)


def _serve_first_store_on(meeting):
    """torch has no way to hand `init_process_group` a socket that is listening already."""
    rendezvous = sys.modules["torch.distributed.rendezvous"]
    make_store = rendezvous.TCPStore

    def first_store(**options):
        rendezvous.TCPStore = make_store
        return make_store(**options, master_listen_fd=meeting.detach())

    rendezvous.TCPStore = first_store


def printed_commands(outcome):
    """The arguments of each `sftlib` command that a refusal has printed on a line of its own."""
    return [shlex.split(line)[1:] for line in outcome.err.splitlines() if line.startswith("  sftlib ")]

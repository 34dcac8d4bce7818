"""New processes, without the seconds that it takes to import torch and transformers.

Each is a copy of this process as it was before any test had run, and imports our own code anew from the folder that it is given.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from subprocess import CompletedProcess

from helpers import ROOT

FORK = multiprocessing.get_context("fork")
LIBRARIES = [
    "sklearn.manifold",
    "transformers.models.auto.image_processing_auto",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("bert", "clip", "dinov2", "resnet")),
]


def _is_ours(path):
    return Path(path).is_relative_to(ROOT) and "site-packages" not in str(path)


def _execute(program, folder, logs):
    for descriptor, log in enumerate(logs, start=1):
        with open(log, "wb") as stream:
            os.dup2(stream.fileno(), descriptor)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    for name, module in list(sys.modules.items()):
        if _is_ours(vars(module).get("__file__") or "/"):
            del sys.modules[name]
    sys.path = [str(folder), *(path for path in sys.path if path and not _is_ours(path))]
    os.chdir(folder)
    os.fsync = lambda descriptor: None
    exec(program, {"__name__": "__main__"})


def _serve(requests, other_end):
    other_end.close()  # so that this process ends with the tests, however they end
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            processes = [FORK.Process(target=_execute, args=job) for job in requests.recv()]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
            requests.send([process.exitcode for process in processes])


def start():
    """Make the copy that the processes are forked from. A later one would inherit torch's threads, and the tests' patches."""
    global connection
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # or every full collection would walk the libraries' objects again
    connection, requests = FORK.Pipe()
    FORK.Process(target=_serve, args=(requests, connection)).start()
    requests.close()
    return connection


def at_once(*programs, folder=ROOT):
    """Run some Python programs side by side, in `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        jobs = [(program, folder, [Path(scratch, f"{i}.out"), Path(scratch, f"{i}.err")]) for i, program in enumerate(programs)]
        connection.send(jobs)
        return [
            CompletedProcess(program, code, *(log.read_text(encoding="utf-8") for log in logs))
            for (program, _, logs), code in zip(jobs, connection.recv(), strict=True)
        ]


def succeed(*programs, folder=ROOT):
    """What they print to stdout."""
    ended = at_once(*programs, folder=folder)
    for done in ended:
        assert done.returncode == 0, done.stderr
    return "".join(done.stdout for done in ended)


def command(module, flags):
    """The program that does `python -m module flags`."""
    return f"import runpy, sys; sys.argv[1:] = {list(map(str, flags))!r}; runpy.run_module({module!r}, run_name='__main__')"

"""Runs `fedprompt` in another process, forked from a server that imports torch only once."""

import multiprocessing
import os
import sys
from multiprocessing import forkserver
from unittest import mock

from fed.cli.main import main
from support import ROOT

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "fed.runs.run"])


def start(words, console, **variables):
    """The started process. It prints to the file `console`, in whose folder it works, and has our environment."""
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))):
        forkserver.ensure_running()
    console.touch()
    process = CONTEXT.Process(target=run, args=(list(map(str, words)), console, os.environ | variables))
    process.start()
    return process


def run(words, console, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(console.parent)
    with console.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    main(words)

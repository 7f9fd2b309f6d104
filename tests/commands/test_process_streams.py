"""The command with its streams closed or broken, and when it is interrupted."""

import os
import subprocess
import sys

import pytest
from samples import FLAGS, ROOT, launch, ragged, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses a POSIX shell, signals and /dev/full")


def redirected(redirection, *args, **options):
    line = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, ROOT / "cli.py", *args]
    return subprocess.run(line, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("closed", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_do_not_stop_the_work(tmp_path, closed):
    done = redirected(closed, "optimize", write(ragged(), tmp_path / "m.onnx"), "-o", tmp_path / "out.onnx", *FLAGS)
    assert (done.returncode, done.stderr) == (0, "") and (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_an_error_that_cannot_be_shown_keeps_its_status(redirection):
    done = redirected(redirection, "check", "m.onnx", "--shape", "?", stdout=subprocess.PIPE)
    assert (done.returncode, done.stdout) == (2, "")


def test_a_full_device_is_one_line():
    done = redirected(">/dev/full", "passes")
    assert done.returncode == 2 and done.stderr == "trt-rewriter: error: [Errno 28] No space left on device\n"


@pytest.mark.parametrize(("argument", "status"), [("--help", 0), ("passes", 141)])
def test_a_reader_that_has_gone_is_no_error(argument, status):
    reader, writer = os.pipe()
    os.close(reader)
    done = redirected("", argument, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (status, "")


_INTERRUPT = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
class Finder:
    def find_spec(self, name, *rest):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if name == "numpy":
                    raise ImportError("as an extension module reports it") from None
                raise
            time.sleep(0.1)
sys.meta_path.insert(0, Finder())
"""


@pytest.mark.parametrize("module", ["argparse", "rewriter.config.project", "numpy"])
def test_ctrl_c_during_an_import(tmp_path, module):
    path = write(ragged(), tmp_path / "m.onnx")
    done = launch("optimize", path, "-o", tmp_path / "out.onnx", setup=_INTERRUPT.format(module=module))
    assert (done.returncode, done.stderr) == (130, "trt-rewriter: error: interrupted\n")
    assert os.listdir(tmp_path) == ["m.onnx"]

"""The pool, the worker and the engine wrapper, on a pretend GPU. This file is also the worker that the pool starts.

A "model" is a JSON file that says how its engine behaves. No figure here is a measurement.
"""

import ctypes
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from rewriter.errors import MeasureError
from rewriter.measure import channel, local, worker
from rewriter.measure.jobs import Card, Job


def floats(address, shape):
    return np.ctypeslib.as_array((ctypes.c_float * math.prod(shape)).from_address(address))


class Gpu:
    """Host memory as device memory, and a clock that only launches advance."""

    stream, clock, capturing, timing = 1, 0.0, False, False

    def __init__(self):
        self.memory = {}

    def allocate(self, size):
        block = ctypes.create_string_buffer(size + 1)
        self.memory[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def free(self, address):
        del self.memory[address]

    def upload(self, address, array):
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array, address):
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def capture(self, enqueue):
        self.capturing = True
        try:
            enqueue()
        finally:
            self.capturing = False
        return enqueue

    def replay(self, graph):
        graph()

    def time(self, launch, count):
        start, self.timing = self.clock, True
        for _ in range(count):
            launch()
        self.timing = False
        return (self.clock - start) / count

    def card(self):
        return Card(1.0, 2.0, 3.0)

    def name(self):
        return "pretend"

    driver = name

    def synchronize(self, *_):
        return None

    attach = destroy = synchronize


class Scaler:
    """An engine, its context and its inspector in one: y = gain * x."""

    num_io_tensors, profiler, allocator = 2, None, None

    def __init__(self, gpu, spec):
        self.gpu, self.spec, self.shape, self.addresses = gpu, spec, (-1,), {}
        self.get_tensor_name = ["x", "y"].__getitem__
        self.get_tensor_mode = {"x": "input", "y": "output"}.get
        self.get_tensor_shape = lambda name: (-1,) if name == "x" or spec.get("sized_by_data") else self.shape
        self.get_tensor_dtype = lambda name: SimpleNamespace(name="FLOAT")
        self.get_tensor_location = self.is_shape_inference_io = lambda name: False
        self.create_runtime_config = SimpleNamespace
        self.create_execution_context = self.create_engine_inspector = lambda *_: self
        self.get_engine_information = lambda _: '{"Layers": [{"Name": "scale", "LayerType": "kgen"}]}'

    def set_input_shape(self, name, shape):
        self.shape = shape
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        self.allocator = allocator

    def execute_async_v3(self, stream):
        if self.spec.get("fails") == "run" or (self.gpu.capturing and self.spec.get("fails") == "capture"):
            return False
        if self.profiler:
            if self.spec.get("fails") == "profile":
                os._exit(9)
            self.profiler.report_layer_time("scale", 0.25)
        if self.allocator:
            self.addresses["y"] = self.allocator.reallocate_output_async("y", 0, 4 * self.shape[0], 4, stream)
            self.allocator.notify_shape("y", self.shape)
        if "trace" in self.spec:
            with open(self.spec["trace"], "a") as trace:
                trace.write(f"{os.getpid()} {self.gpu.timing}\n")
            time.sleep(0.002)
        x, y = (floats(self.addresses[name], self.shape) for name in "xy")
        y[:] = x * self.spec.get("gain", 1)
        self.gpu.clock += self.spec.get("us", 100) * self.shape[0]
        return True


def build(path, job, feeds, fold):
    spec = json.loads(Path(path).read_text())
    spec = spec.get("folded", spec) if fold else spec
    if spec.get("fails") == "crash":
        os._exit(9)
    if spec.get("fails") == "hang":
        time.sleep(60)
    if spec.get("fails") == "build":
        print("[TRT] [E] no tactic fits")
        raise RuntimeError("Invalid Engine. Please ensure the engine was built correctly")
    if "meet" in spec:
        Path(spec["meet"], str(os.getpid())).touch()
        while len(os.listdir(spec["meet"])) < 2:
            time.sleep(0.001)
    while "until" in spec and not Path(spec["until"]).exists():
        with open(spec["beat"], "a") as trace:
            trace.write(f"{os.getpid()} building\n")
        time.sleep(0.001)
    return json.dumps(spec).encode()


def pretend(pipes):
    gpu = Gpu()
    trt = SimpleNamespace(
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=lambda built: Scaler(gpu, json.loads(built))),
        DynamicShapesKernelSpecializationStrategy=SimpleNamespace(EAGER=1),
        TensorIOMode=SimpleNamespace(INPUT="input"),
        TensorLocation=SimpleNamespace(HOST="host"),
        LayerInformationFormat=SimpleNamespace(JSON=1),
        IProfiler=object,
        IOutputAllocator=object,
    )
    builder = SimpleNamespace(trt=trt, rtx=True, logger=None, version="0", build=build, load_plugins=len)
    worker.work(pipes, builder, gpu)


if __name__ == "__main__":
    channel.serve(pretend)

import pytest  # noqa: E402 - the worker starts faster without it


def pool(**options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "installed_engines", lambda: ["tensorrt-rtx"])
        patch.setattr(local, "_cores", lambda: 3)
        return local.LocalBackend(__name__, **options)


@pytest.fixture(scope="module")
def backend():
    with pool() as opened:
        yield opened


@pytest.fixture
def job(tmp_path):
    def make(*specs, shapes=({"x": (4,)},), **options):
        paths = tuple(tmp_path / f"{i}.json" for i in range(len(specs)))
        for path, spec in zip(paths, specs, strict=True):
            path.write_text(json.dumps(spec))
        return Job(paths, shapes, rounds=3, **options)

    return make


def test_each_model_is_timed_compared_and_profiled_at_each_shape(backend, job, capfd):
    first, second = backend.run(job({}, {"us": 50, "gain": 1.5}, shapes=({"x": (4,)}, {"x": (8,)}), profile=True))
    assert first.samples_us == ((400,) * 3, (800,) * 3)
    assert (second.median(), second.median(1)) == (200, 400)
    assert (first.mismatch, second.mismatch) == (0, pytest.approx(0.5))
    assert [(layer.name, layer.microseconds, layer.info["LayerType"]) for layer in second.layers] == [
        ("scale", 250, "kgen")
    ]
    assert second.card == Card(1.0, 2.0, 3.0) and not second.notes
    assert backend.identity == {"gpu": "pretend", "engine": "tensorrt-rtx", "version": "0", "driver": "pretend"}
    assert capfd.readouterr() == ("", "")
    assert "POLYGRAPHY_USE_TENSORRT_RTX" not in os.environ


@pytest.mark.parametrize(
    ("fails", "cause"), [("build", "Invalid Engine: no tactic fits"), ("run", "could not run"), ("crash", "status 9")]
)
def test_a_failure_costs_only_its_own_model(backend, job, fails, cause):
    first, broken, last = backend.run(job({}, {"fails": fails}, {"us": 50}))
    assert cause in broken.error and not broken.samples_us
    assert (first.median(), last.median(), last.mismatch) == (400, 200, 0)


def test_nothing_is_compared_with_a_first_model_that_failed(backend, job):
    timings = backend.run(job({"fails": "build"}, {}, {"gain": 2}))
    assert [timing.mismatch for timing in timings] == [None, None, None]


def test_only_a_baseline_that_needs_folding_has_every_model_folded(backend, job):
    needy, willing = {"fails": "build", "folded": {}}, {"folded": {"us": 50}}
    first, second = backend.run(job(needy, willing))
    assert (first.median(), second.median(), second.mismatch) == (400, 200, 0)
    assert "constants folded" in second.notes[0] and "no tactic fits" in second.notes[0]
    first, second = backend.run(job(willing, needy))
    assert first.median() == 400 and not first.notes and second.error


@pytest.mark.parametrize("spec", [{"fails": "capture"}, {"sized_by_data": True}])
def test_one_engine_without_a_graph_puts_all_on_plain_launches(backend, job, spec):
    timings = backend.run(job({}, spec))
    assert all("plain launches" in timing.notes[0] and timing.mismatch == 0 for timing in timings)


def test_a_crash_while_profiling_keeps_the_times(backend, job):
    good, bad = backend.run(job({}, {"fails": "profile"}, profile=True))
    assert good.layers and not good.notes
    assert bad.median() == 400 and bad.error is None and "profiling failed" in bad.notes[0]


def test_builds_overlap_but_no_launch_falls_inside_a_timing(backend, job, tmp_path):
    (tmp_path / "meet").mkdir()
    both = job({"trace": str(tmp_path / "trace"), "meet": str(tmp_path / "meet")})
    with ThreadPoolExecutor(2) as threads:
        assert [timings[0].median() for timings in threads.map(backend.run, [both, both])] == [400, 400]
    launches = [line.split() for line in (tmp_path / "trace").read_text().splitlines()]
    processes = {process for process, _ in launches}
    assert len(processes) == 2
    for process in processes:
        timed = [i for i, launch in enumerate(launches) if launch == [process, "True"]]
        assert {other for other, _ in launches[timed[0] : timed[-1]]} == {process}


def test_a_build_is_paused_during_a_timing(backend, job, tmp_path):
    trace, stop = tmp_path / "trace", tmp_path / "stop"
    both = job({"beat": str(trace), "until": str(stop)}, {"trace": str(trace)})
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(backend.run, replace(both, models=both.models[:1]))
        while not trace.exists():
            time.sleep(0.01)
        backend.run(replace(both, models=both.models[1:]))
        stop.touch()
        assert slow.result()[0].median() == 400
    events = [line.split()[1] for line in trace.read_text().splitlines()]
    timed = [i for i, event in enumerate(events) if event == "True"]
    assert "building" not in events[timed[2] : timed[-1]]


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="reads /proc")
def test_a_paused_worker_does_not_outlive_a_killed_parent(tmp_path):
    script = f"""
import os, pathlib, time
from rewriter.measure.process import Worker
worker = Worker({__name__!r}, "tensorrt-rtx")
worker.receive(60)
with worker.paused():
    print(worker._process.pid, flush=True)
    time.sleep(0.2)
    os.kill(os.getpid(), 9)
"""
    environment = dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path), TMPDIR=str(tmp_path))
    pid = int(subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=False).stdout)

    def state():
        try:
            return Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1][0]
        except OSError:
            return "Z"

    deadline = time.monotonic() + 10
    while state() != "Z" and time.monotonic() < deadline:
        time.sleep(0.01)
    assert state() == "Z"


def test_outputs_that_overflow_are_not_compared(backend, job):
    second = backend.run(job({"gain": math.nan}, {}))[1]
    assert second.mismatch is None and "--inputs" in second.notes[0]


def test_a_build_over_the_jobs_limit_costs_only_its_own_model(backend, job):
    first, slow = backend.run(job({}, {"fails": "hang"}, build_seconds=1))
    assert first.median() == 400 and slow.timed_out


def test_builds_are_counted_on_request(backend, job, capsys):
    backend.run(job({}, {}, progress=True))
    assert "building engines: 0 of 2 done" in capsys.readouterr().err


def test_classic_builds_run_one_at_a_time(monkeypatch):
    monkeypatch.setattr(local, "installed_engines", lambda: ["tensorrt"])
    monkeypatch.setattr(local, "_cores", lambda: 16)
    with local.LocalBackend(__name__) as classic:
        assert classic.workers == 1


def test_a_hang_is_an_error_and_a_closed_pool_starts_nothing(job):
    with pool(silence=0.3) as backend:
        hung, skipped = backend.run(job({"fails": "hang"}, {}))
        assert "did not answer" in hung.error and "not built" in skipped.error
        assert hung.timed_out and skipped.timed_out
    with pytest.raises(MeasureError, match="stopped"):
        backend.run(job({}))


def test_a_kept_engine_is_not_built_again(backend, job):
    kept = job({"us": 50}, keeps_engines=True)
    assert backend.run(kept)[0].median() == 200
    job({"fails": "build"})
    assert backend.run(kept)[0].median() == 200
    assert backend.run(replace(kept, keeps_engines=False))[0].error


def test_a_job_ends_at_its_deadline(job):
    with pool(workers=1) as own:
        started = time.monotonic()
        timings = own.run(job({}, {"fails": "hang"}, deadline=started + 1))
        assert all(timing.timed_out for timing in timings) and time.monotonic() - started < 5
        assert own.run(job({}))[0].median() == 400


def test_a_ranked_output_is_not_compared(backend, job):
    _, second = backend.run(job({}, {"gain": -1}, ranked=("y",)))
    assert second.mismatch is None and not second.notes


def test_a_timing_can_have_its_engines_data(backend, job):
    [timing] = backend.run(job({"gain": 2}, returns_data=True))
    assert timing.inputs["x"].any() and np.array_equal(timing.outputs["y"], 2 * timing.inputs["x"])

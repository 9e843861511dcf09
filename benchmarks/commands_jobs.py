"""The jobs of commands.py, and the runner that measures them at one input size."""

import asyncio
import json
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from commands_peers import IMAGE_COUNT, SEGMENTER_SETTINGS

from endosynth.data.dataset import Dataset
from endosynth.io.atomic import write_file

READER_COUNT = 20
TRAINING_PLAN = """
[generator]
scene = {steps = 4}
renderer = {steps = 2}
"""
COMPARISON_PLAN = """
[compare]
model = "probe"
arms = ["real_strong", "real_plus_synthetic"]
size = 112
views = 1
steps = 20
seeds = 3
reviews = 1
"""


class Job(NamedTuple):
    """A command that runs in the input's directory, and writes to a subdirectory named after the job."""

    arguments: str  # the command line after `endosynth`
    input_description: str = ""  # empty if the input has only one size
    dependencies: tuple[str, ...] = ()
    function: str = ""  # "module:function", if that is not the `endosynth` function named like the command


class PeerComparison(NamedTuple):
    """A part of a command's work that other libraries can also do."""

    description: str
    implementations: dict[str, str]  # the name of a function in commands_peers.py -> its label


# The placeholders are the keys of `JobRunner.sizes`, and the paths `data` and `model`.
DEFAULT_JOBS = {
    "help": Job("--help"),
    "generators": Job("generators", function="endosynth.generators.listing:list_generators"),
    "download": Job("download"),
    "prepare": Job("prepare frames --out prepare", "{frames} frames"),
    "train": Job("train prepare --from starter --config train.toml --out train", "{frames} frames", ("prepare",)),
    "generate": Job("generate {model} -n {images} --out generate", "{images} images", ("train",)),
    "sweep": Job(
        "sweep train --real swapped -n {sweep_images} --guidance 1 --guidance 3 --out sweep",
        input_description="2 × {sweep_images} images",
        dependencies=("train",),
    ),
    "audit": Job("audit generate --real prepare --out audit", "{images} images, {frames} frames", ("generate",)),
    "compare": Job(
        "compare prepare --synthetic generate --config compare.toml --out compare",
        input_description="{images} images, {frames} frames",
        dependencies=("generate",),
    ),
    "predict": Job("predict compare frames/images --out predict", "{frames} frames", ("compare",)),
    # With prompts from shapes, SAM processes every frame. After a segmenter, the fraction would depend on the input.
    "annotate": Job("annotate frames/images --synthetic --out annotate", "{frames} frames"),
    "export": Job("export generate --audit audit --out export", "{images} images", ("audit",)),
    "verify": Job("verify frames/images", "{frames} frames"),
    "readers-create": Job(
        "readers create prepare --synthetic generate --use-test --notes --per-class {per_class} --out readers-create",
        input_description="2 × {per_class} images",
        dependencies=("generate",),
        function="endosynth.readers:create",
    ),
    "readers-serve": Job(
        "readers serve readers-serve --port 0",
        input_description="{answers} answers",
        dependencies=("readers-create",),
        function="endosynth.readers:serve",
    ),
    "readers-analyze": Job(
        "readers analyze readers-serve --include-unfinished --out readers-analyze",
        input_description="{answers} answers",
        dependencies=("readers-serve",),
        function="endosynth.readers:analyze",
    ),
    "run": Job("run frames --from starter --config run.toml --out run", "{frames} frames, {images} images"),
}
OPTIONAL_JOBS = {"demo": Job("demo --out demo"), "default-run": Job("run {data} --out default-run")}
JOBS = DEFAULT_JOBS | OPTIONAL_JOBS

PEER_COMPARISONS = {
    "generate": PeerComparison(
        f"Generate {IMAGE_COUNT} images",
        {
            "generate_with_endosynth": "endosynth's starter, 256 px, with masks and files",
            "generate_with_diffusers": "diffusers' DDPM, 64 px, 16 channels, 20 steps",
        },
    ),
    "audit": PeerComparison(
        f"Inception scores of {IMAGE_COUNT} images against {IMAGE_COUNT}",
        {
            "score_with_endosynth": "endosynth",
            "score_with_torch_fidelity": "torch-fidelity",
            "score_with_clean_fid": "clean-fid",
        },
    ),
    "compare": PeerComparison(
        "Train a U-Net with a ResNet-18 encoder: {steps} steps of {batch} at {size} px".format(**SEGMENTER_SETTINGS),
        {"train_with_endosynth": "endosynth", "train_with_plain_loop": "A plain segmentation_models.pytorch loop"},
    ),
}

# The last file that each stage of a run writes.
STAGE_FILES = {
    "prepare": "data/dataset.json",
    "plan": "study.toml",
    "train": "model/model.json",
    "generate": "synthetic/dataset.json",
    "audit": "audit/audit.json",
    "compare": "comparison/results.json",
    "report": "results.json",
}


class JobFailedError(Exception):
    pass


class JobRunner:
    """Runs and measures jobs on an input that is `scale` times the size given in `options`."""

    def __init__(self, options, scale):
        self.options = options
        self.directory = options.out.resolve() / f"times-{scale}"
        self.failed_jobs = set()
        images_per_class = scale * (options.frames // 10)
        self.sizes = {
            "frames": scale * options.frames,
            "images": scale * options.images,
            "sweep_images": scale * 5,
            "per_class": images_per_class,
            "answers": READER_COUNT * images_per_class,
        }

    def measure_command(self, name):
        job = JOBS[name]
        custom_model = self.options.model
        if job.input_description:
            self._write_inputs()
        if name != "generate" or not custom_model:
            for dependency in job.dependencies:
                self.measure_command(dependency)
        if name == "sweep":
            self._swap_val_and_test()

        paths = {"data": self.options.data.resolve(), "model": custom_model.resolve() if custom_model else "train"}
        arguments = [word.format(**self.sizes, **paths) for word in shlex.split(job.arguments)]
        function = None
        if name != "help":
            function = job.function or f"endosynth:{arguments[0]}"
        measurements = self._measure_once(name, function, arguments)
        if name == "export":  # its work depends on how many images passed the audit
            measurements["exported_count"] = len(Dataset.open(self.directory / name))
        return measurements

    def measure_peer(self, function_name):
        self.measure_command("prepare")
        if function_name in PEER_COMPARISONS["audit"].implementations:
            self._measure_once("write_scoring_inputs", "commands_peers:write_scoring_inputs")
        return self._measure_once(function_name, f"commands_peers:{function_name}")

    def _write_inputs(self):
        """Copy evenly spaced frames, so that both input sizes cover the same patients."""
        run_config = self.directory / "run.toml"  # written last
        if run_config.exists():
            return
        subdirectories = [path for path in self.options.data.iterdir() if path.is_dir()]
        if len(subdirectories) != 2:
            sys.exit(f"{self.options.data} must contain exactly two directories: one of frames and one of masks.")
        mask_directory, image_directory = sorted(subdirectories, key=get_directory_size)  # masks compress better
        image_paths = sorted(image_directory.iterdir())
        frame_count = self.sizes["frames"]
        if len(image_paths) < frame_count:
            sys.exit(f"{image_directory} has {len(image_paths)} frames, and {frame_count} are needed. Lower --frames.")
        for index in range(frame_count):
            image_path = image_paths[index * len(image_paths) // frame_count]
            mask_path = mask_directory / f"{image_path.stem}.png"
            write_file(self.directory / "frames" / "images" / image_path.name, image_path.read_bytes())
            write_file(self.directory / "frames" / "masks" / mask_path.name, mask_path.read_bytes())
        write_file(self.directory / "train.toml", TRAINING_PLAN)
        write_file(self.directory / "compare.toml", COMPARISON_PLAN)
        write_file(run_config, f"[images]\ncount = {self.sizes['images']}\n{TRAINING_PLAN}{COMPARISON_PLAN}")

    def _swap_val_and_test(self):
        """`sweep` needs five validation frames, and only the test split of the small input has that many."""
        directory = shutil.copytree(self.directory / "prepare", self.directory / "swapped", dirs_exist_ok=True)
        dataset = Dataset.open(directory)
        Dataset.create(directory, dataset.info, dataset.table.replace({"split": {"val": "test", "test": "val"}}))

    def _measure_once(self, name, function, arguments=()):
        """Return the job's saved measurements, after running it if there are none."""
        if name in self.failed_jobs:
            raise JobFailedError
        result_path = self.directory / "measurements" / f"{name}.json"
        if result_path.exists():
            return json.loads(result_path.read_bytes())

        shutil.rmtree(self.directory / name, ignore_errors=True)  # a resumed job would appear faster than it is
        log_path = result_path.with_suffix(".log")
        write_file(log_path, "")
        if function:
            function_result_path = result_path.with_suffix(".function")
            script = Path(__file__).resolve().with_name("commands_timed.py")
            command = [sys.executable, script, function_result_path, function, *arguments]
            measurements = self._run_process(name, command, log_path)
            measurements |= json.loads(function_result_path.read_bytes())
        else:
            measurements = self._run_process(name, [sys.executable, "-m", "endosynth", *arguments], log_path)
        write_file(result_path, json.dumps(measurements))
        print(f"{self.directory.name} {name}: {measurements['wall']:.1f} s", file=sys.stderr, flush=True)
        return measurements

    def _run_process(self, name, command, log_path):
        is_server = name == "readers-serve"
        if is_server:
            shutil.copytree(self.directory / "readers-create", self.directory / name)
        start_cpu_seconds = get_child_cpu_seconds()
        start_time = time.time()
        with (
            log_path.open("w") as log,
            subprocess.Popen(command, cwd=self.directory, stdout=log, stderr=log) as process,
        ):
            try:
                if is_server:
                    simulate_readers(process, log_path, self.sizes["per_class"])
                process.wait()
            finally:
                process.kill()
        measurements = {"wall": time.time() - start_time, "cpu": get_child_cpu_seconds() - start_cpu_seconds}
        if process.returncode:
            self.failed_jobs.add(name)
            print(f"{name} failed. The end of {log_path}:\n{log_path.read_text()[-1500:]}", file=sys.stderr, flush=True)
            raise JobFailedError
        if name == "run" or name in OPTIONAL_JOBS:
            measurements["stages"] = compute_stage_seconds(self.directory / name, start_time)
        return measurements


def get_directory_size(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def compute_stage_seconds(run_directory, start_time):
    stage_seconds = {}
    for stage, file_name in STAGE_FILES.items():
        end_time = (run_directory / file_name).stat().st_mtime
        stage_seconds[stage] = end_time - start_time
        start_time = end_time
    return stage_seconds


def simulate_readers(server, log_path, answers_per_reader):
    """Send answers to the local `server` process without pausing, and then stop it with SIGINT."""
    from readers_load import read_until_killed

    while not (invitation := re.search(r":(?P<port>\d+)(?P<path>/join/\S+)\s", log_path.read_text())):
        if server.poll() is not None:
            return
        time.sleep(0.05)
    interruptible_server = SimpleNamespace(kill=lambda: server.send_signal(signal.SIGINT))
    port = int(invitation["port"])
    asyncio.run(
        read_until_killed(interruptible_server, port, invitation["path"], READER_COUNT, answers_per_reader, pause=0)
    )

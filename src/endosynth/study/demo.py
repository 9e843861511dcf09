"""The `demo` command: a complete study on the phantom, a built-in dataset of rendered colonoscopy frames."""

import time
from pathlib import Path

from endosynth.data.decode_cache import cache_decoded_images
from endosynth.data.phantom import write_phantom
from endosynth.io.output_directory import lock_output_directory
from endosynth.io.run_directory import RunDirectory
from endosynth.report.result import command
from endosynth.study.planning.overrides import load_overrides
from endosynth.study.planning.planner import plan_study
from endosynth.study.planning.saved_plan import load_or_create_plans, resolve_seed
from endosynth.study.stages import StudyResult, run_stages

# Fixed counts, so that the result does not depend on the speed of the machine.
_DEMO_PLAN = {
    "generator": {"size": 128, "scene": {"steps": 800}, "renderer": {"steps": 450, "restoring_weight": 3}},
    "images": {"count": 96},
    "compare": {"model": "probe", "size": 112, "views": 2, "steps": 120, "seeds": 3, "reviews": 3},
}


@command
def demo(out: str | Path = "runs/demo", *, seed: int | None = None, device: str | None = None) -> StudyResult:
    """Run a small study on simulated colonoscopy images and write `out/report.html`.

    Args:
        out: The run directory. Repeating the call resumes an interrupted run.
        seed: The random seed. The default is the saved plan's seed, or 0.
        device: "cpu", "cuda", "cuda:N" or "mps". The default is CUDA if it is available, and otherwise the CPU.
    """
    start_time = time.perf_counter()
    run_directory = RunDirectory(Path(out))
    overrides = load_overrides(seed=seed)
    with lock_output_directory(run_directory.root, "demo", {}), cache_decoded_images(run_directory.root):
        data_seed = resolve_seed(run_directory, overrides)
        real = write_phantom(run_directory.data, patients=50, frames=4, size=128, seed=data_seed)
        planner_overrides = overrides.with_defaults(_DEMO_PLAN)
        plans = load_or_create_plans(run_directory, overrides, lambda: plan_study(real, planner_overrides, start_time))
        return run_stages(real, plans[0], run_directory)

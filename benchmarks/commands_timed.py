"""Run and measure one job of commands.py in a separate process. It reads memory use from /proc, so it needs Linux.

    python commands_timed.py RESULT_FILE MODULE:FUNCTION [ARGUMENT ...]

With arguments, they are run as an `endosynth` command line, and FUNCTION is measured when the command calls it.
Without arguments, FUNCTION is called directly. The function's measurements exclude the modules that it imports.
"""

import importlib._bootstrap
import json
import pkgutil
import re
import sys
import time
from contextlib import contextmanager
from functools import wraps
from pathlib import Path


def read_memory_megabytes(field_name):
    kibibytes = int(re.search(rf"{field_name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return kibibytes * 1024 / 1e6


def read_usage():
    return {"wall": time.perf_counter(), "cpu": time.process_time(), "memory": read_memory_megabytes("VmRSS")}


@contextmanager
def measure_imports():
    """Yield a dictionary that accumulates the time and memory used by imports within the block."""
    import_usage = dict.fromkeys(read_usage(), 0.0)
    find_and_load = importlib._bootstrap._find_and_load  # every module that is not yet loaded passes through it
    is_importing = False

    def find_and_load_measured(*arguments, **options):
        nonlocal is_importing
        if is_importing:  # a nested import is already part of the outer one
            return find_and_load(*arguments, **options)
        usage_before = read_usage()
        is_importing = True
        try:
            return find_and_load(*arguments, **options)
        finally:
            is_importing = False
            for name, value in read_usage().items():
                import_usage[name] += value - usage_before[name]

    importlib._bootstrap._find_and_load = find_and_load_measured
    try:
        yield import_usage
    finally:
        importlib._bootstrap._find_and_load = find_and_load


def wrap_with_measurement(function, measurements):
    """Return a wrapper of `function` that stores its wall time, CPU time and added peak memory in `measurements`."""

    @wraps(function)
    def call_and_measure(*arguments, **options):
        usage_before = read_usage()
        with measure_imports() as import_usage:
            result = function(*arguments, **options)
        usage_after = read_usage() | {"memory": read_memory_megabytes("VmHWM")}
        for name, value in usage_after.items():
            measurements[name] = value - usage_before[name] - import_usage[name]
        return result

    return call_and_measure


def run_command_line(arguments):
    from endosynth.cli import main as cli_main

    sys.argv = ["endosynth", *arguments]
    try:
        cli_main()
    except SystemExit as exit_request:
        if exit_request.code:
            raise


def main(result_file, function_name, *arguments):
    function = pkgutil.resolve_name(function_name)
    measurements = {}
    measured_function = wrap_with_measurement(function, measurements)
    if arguments:
        # The command may take the function from the module that exports it or from the one that defines it.
        for module_name in (function_name.partition(":")[0], function.__module__):
            setattr(sys.modules[module_name], function.__name__, measured_function)
        run_command_line(arguments)
    else:
        measured_function()
    if not measurements:
        sys.exit(f"The command did not call {function_name}.")
    Path(result_file).write_text(json.dumps({"function": measurements, "peak": read_memory_megabytes("VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])

import pytest

from endosynth import InputError
from endosynth.io.run_directory import RunDirectory


def test_list_generator_runs_skips_runs_without_model(tmp_path):
    run = RunDirectory(tmp_path)
    run.get_generator_run("dcgan").root.mkdir(parents=True)
    run.get_generator_run("cascade").model.mkdir(parents=True)
    assert run.list_generator_runs() == [RunDirectory(tmp_path / "generators" / "cascade")]


def test_check_single_generator_lists_nested_runs(tmp_path):
    run = RunDirectory(tmp_path)
    run.check_single_generator()
    run.get_generator_run("cascade").model.mkdir(parents=True)
    with pytest.raises(InputError, match=r"several generators.*cascade"):
        run.check_single_generator()

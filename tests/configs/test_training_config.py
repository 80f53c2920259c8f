import pytest

import wirelap as wl
from wirelap.configs.training import read_training, training_presets


@pytest.mark.parametrize("name", training_presets())
def test_presets_are_valid(name):
    assert read_training(name).detector == name


def test_classes_and_weights_are_found_beside_the_config(tmp_path):
    text = 'model.kind = "a.py:Net"\ntraining = {loss = "pack.age:Dice", init = "runs/first"}'
    (tmp_path / "train.toml").write_text(text)
    config = read_training(tmp_path / "train.toml")
    assert config.model.kind == f"{tmp_path / 'a.py'}:Net"
    assert config.training.loss == "pack.age:Dice"
    assert config.training.init == tmp_path / "runs/first"


def test_files_are_found_beside_the_config(tmp_path):
    (tmp_path / "mine.toml").touch()
    text = 'detector = "mine.toml"\ndata.files = ["a/*.h5"]\nsimulation.deposits = "d.npz"'
    (tmp_path / "train.toml").write_text(text)
    config = read_training(tmp_path / "train.toml")
    assert config.detector == str(tmp_path / "mine.toml")
    assert config.data.files == (tmp_path / "a/*.h5",)
    assert config.simulation.deposits == tmp_path / "d.npz"


def test_a_list_of_one_needs_no_brackets(tmp_path):
    (tmp_path / "t.toml").write_text('anodes = 1\n[data]\nfiles = "a.h5"\ninputs = "raw"')
    config = read_training(tmp_path / "t.toml")
    assert (config.anodes, config.data.inputs) == ((1,), ("raw",))
    assert config.data.files == (tmp_path / "a.h5",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("training.step = 5", "unknown key 'training.step': did you mean 'steps'"),
        ("training.steps = 0", "training.steps: .*greater than or equal to 1"),
        ("training.steps = true", "training.steps: .*integer"),
        ("training.learning_rate = nan", "training.learning_rate: .*finite"),
        ("model.args = {hidden = 3}", "model: args is for a class of your own"),
        ("model = {kind = 'a:B', args = {day = 2020-01-01}}", "model.args.day"),
        ("training.loss = 'dice'", "training.loss: it must be FILE.py:CLASS"),
        ("training.loggers = ['wandb']", "training.loggers.*'tensorboard'"),
        ("model.width = 4096", "model: .*limit is 2048"),
        ("data.ticks = [9, 3]", r"data: ticks must be \[first, end\]"),
        ("data.truth_files = ['t.h5']", "data: truth_files has 1 entries, and files 0"),
        ("data.inputs = ['raw', 'deposplat']", "the truth, 'deposplat', is among the inputs"),
        ("simulation.charge = 1e40", "simulation.charge: .*less than"),
        ("extends = 'toy'", "a detector, not a training config.*--map"),
        ("simulation.tick = 500", "simulation.tick: .*less than or equal to 5"),
    ],
)
def test_mistakes_name_the_key(tmp_path, text, message):
    (tmp_path / "t.toml").write_text(text)
    with pytest.raises(wl.InputError, match=f"t.toml: .*{message}"):
        read_training(tmp_path / "t.toml")


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "t.toml").write_text("format_version = 2")
    with pytest.raises(wl.InputError, match="2 is newer than this wirelap reads"):
        read_training(tmp_path / "t.toml")


def test_a_detector_preset_is_told_from_a_training_preset():
    with pytest.raises(wl.InputError, match=r"iceberg: .*a detector.*--map"):
        read_training("iceberg")

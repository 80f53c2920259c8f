import numpy as np
import pytest

from wirelap import DetectorConfig, InputError
from wirelap.configs import detector_presets, read_detector

# A config of format 1, as the manual gives it. Every later release must read it.
WHOLE = """format_version = 1
name = "my-tpc"
height = 1000.0   # along y
width = 600
wrapped = true
planes.U = { pitch = 4.0, angle = 35.7 }
planes.V = { pitch = 4.0, angle = -35.7 }
planes.W = { pitch = 4.0, angle = 0.0 }
"""


@pytest.fixture
def read(tmp_path):
    def read(text, name="d.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return read_detector(tmp_path / name)

    return read


def test_as_editors_save_it(read):
    config = read(WHOLE)
    assert (config.width, config.planes.V.angle, config.wrapped) == (600, -35.7, True)
    assert read(WHOLE.replace("\n", " \r\n").rstrip().encode("utf-8-sig")) == config


@pytest.mark.parametrize("name", detector_presets())
def test_presets_are_named_and_described(name):
    config = read_detector(detector_presets()[name])
    assert config.name == name and config.description


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (WHOLE.replace("height", "hieght"), "unknown key 'hieght': did you mean 'height'"),
        (WHOLE.replace("pitch", "ptich", 1), "'planes.U.ptich': did you mean 'pitch'"),
        (WHOLE.replace("planes.U", "planes.u"), "'planes.u': did you mean 'U'"),
        (WHOLE + "anodes = [{ident = 0, postion = [0, 0, 0]}]", r"anodes\[0\].postion.*'position'"),
        (WHOLE.replace("4.0", "-4.0", 1), "planes.U.pitch: .*greater than 0, not -4.0"),
        (WHOLE.replace("4.0", "true", 1), "planes.U.pitch: .*number"),
        (WHOLE.replace("4.0", '"4 mm"', 1), "planes.U.pitch: .*number"),
        (WHOLE.replace("35.7", "nan", 1), "planes.U.angle: .*finite"),
        (WHOLE.replace("4.0", "4,0", 1), "not valid TOML.*line 6"),
        (WHOLE.replace("width = 600", ""), "missing width"),
        (WHOLE.replace("version = 1", "version = 2"), "format_version: 2 is newer"),
        (WHOLE + "anodes = [{ident = 0}, {ident = 0}]", "same ident"),
        (WHOLE.encode("utf-16"), "UTF-8"),
        ('extends = "protodune_hd"', "did you mean 'protodune-hd'"),
        ('extends = "d.toml"', "circle"),
        ('extends = "absent.toml"', "no file"),
        ('extends = "toy"\nwires = "w.json"', "not both"),
        ('extends = "w.json.bz2"', "a wires file goes in `wires`"),
        ('extends = "toy"\ndead_channels = 17', "dead_channels: .*a list, not 17"),
        ('extends = "toy"\ndead_channels = [true]', "dead_channels.*integer"),
        ('extends = "toy"\n[planes.W]\ndead_channels = [1]', "belongs at the top of the file"),
        ("#" * 5_000_000, "limit"),
    ],
    ids=range(22),
)
def test_errors_name_the_file_key_and_cause(read, text, message):
    with pytest.raises(InputError, match=f"d.toml: .*{message}"):
        read(text)


def test_a_new_pitch_drops_what_depended_on_it(read):
    config = read('extends = "icarus"\nplanes.V.pitch = 4.0', "wide.toml")
    assert config.name == "wide" and config.extends is None
    assert [config.planes[k].count for k in range(3)] == [1056, None, 5600]
    firsts = [anode.planes[k].first_channel for anode in config.anodes for k in range(3)]
    assert firsts == [0, 2400] + [None] * 22


def test_files_extend_files_beside_them(read):
    read('extends = "iceberg"\ndead_channels = [4]', "sub/base.toml")
    assert read('extends = "sub/base.toml"\nplanes.W.depth = 29.0').dead_channels == (4,)
    resized = read('extends = "sub/base.toml"\nwidth = 2299.2\nplanes.W.count = 7')
    assert resized.dead_channels == () and resized.planes.W.count == 7
    assert resized.planes.U.width == pytest.approx(2 * 1151.39)


def test_a_name_may_start_in_the_home_folder(read, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "w.json").touch()
    read('wires = "~/w.json"', "base.toml")
    assert read('extends = "~/base.toml"', "sub/d.toml").wires == str(tmp_path / "w.json")


def test_numpy_numbers_are_numbers():
    plane = {"count": np.int32(9), "pitch": np.float32(3)}
    config = DetectorConfig(extends="toy", dead_channels=np.arange(2), planes={"W": plane})
    plane = {"count": 9, "pitch": 3.0}
    plain = DetectorConfig(extends="toy", dead_channels=[0, 1], planes={"W": plane})
    assert config.model_dump_json() == plain.model_dump_json()

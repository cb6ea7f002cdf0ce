from pathlib import Path

import pytest

from hardware_profiles.catalogue import profile_names
from hardware_profiles.units import parse_size, parse_speed
from planner import InputError, load_profile

SAMPLE = Path(__file__).parents[1] / "samples" / "profile-v1.yaml"


@pytest.mark.parametrize("name", profile_names())
def test_each_built_in_profile_loads_and_names_its_sources(name):
    profile = load_profile(name)
    assert profile.name == name
    assert profile.sources


def test_a_stored_profile_opens():
    profile = load_profile(SAMPLE)
    assert (profile.device_memory, profile.host_memory) == (48 * 2**30, 512 * 10**9)
    assert (profile.inter_host_bandwidth, profile.devices_per_host) == (12.5e9, 4)


def test_bits_are_not_bytes():
    assert (parse_speed("400Gb/s"), parse_speed("400 GB/s")) == (50e9, 400e9)
    assert (parse_size("1.5KiB"), parse_size("2kB")) == (1536, 2000)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("48GiB", "48", "with its unit"),
        ("48GiB", "48Gb", "not a size"),
        ("48GiB", "48GiB of it", "not a size"),
        ("100Gb/s", "100GB", "not a speed"),
        ("100Gb/s", "100", "inter_host_bandwidth"),
        ("host_memory", "host_memroy", "Did you mean 'host_memory'"),
        ("device: cuda", "device: cuda\ndevice: cpu", "duplicate key"),
        ("device: cuda", "a: &a [1]\nb: *a", "aliases are not allowed"),
        ("device: cuda", "device: [", "line"),
    ],
)
def test_a_bad_profile_names_the_file_and_the_cause(tmp_path, old, new, message):
    path = tmp_path / "mine.yaml"
    path.write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"(?s)mine.yaml.*{message}"):
        load_profile(path)

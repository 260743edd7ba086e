import pytest

from pytest_gpuconform.boards import Image, best_fit, board_for, fit, newest_ptx, oldest_cuda
from pytest_gpuconform.cli import main


@pytest.mark.parametrize(
    ("image", "sm", "driver", "expected"),
    [
        (Image("sass", 120), 121, None, "native"),
        (Image("sass", 86), 80, None, "none"),
        (Image("sass", 100), 110, None, "none"),
        (Image("sass", 120, "a"), 121, None, "none"),
        (Image("ptx", 90, "a"), 100, None, "none"),
        (Image("sass", 100, "f"), 103, None, "native"),
        (Image("ptx", 100, "f"), 120, None, "none"),
        (Image("sass", 101, "f"), 103, None, "none"),
        (Image("sass", 101, "a"), 110, None, "native"),
        (Image("ptx", 80, "", (9, 2)), 120, (13, 2), "jit"),
        (Image("ptx", 80, "", (9, 2)), 120, (13, 0), "ptx-too-new"),
        (Image("sass", 80), 87, (12, 6), "uncertain"),
        (Image("sass", 80), 87, None, "uncertain"),
        (Image("sass", 80), 87, (13, 2), "native"),
        (Image("sass", 87), 89, None, "none"),
    ],
)
def test_which_code_runs_where(image, sm, driver, expected):
    assert fit(image, sm, driver) == expected


def test_the_driver_prefers_the_newest_machine_code_to_ptx():
    assert best_fit([Image("ptx", 89), Image("sass", 80), Image("sass", 86)], 89) == ("native", Image("sass", 86))


def test_ptx_and_cuda_releases_map_both_ways():
    assert (oldest_cuda((8, 5)), oldest_cuda((9, 2)), oldest_cuda((10, 1))) == ((12, 5), (13, 2), (14, 1))
    assert (newest_ptx((12, 6)), newest_ptx((14, 1))) == ((8, 5), (10, 1))


def test_an_unknown_capability_borrows_from_an_older_relative():
    assert (board_for(107).name, board_for(107).shared_bytes_per_block) == ("sm_107", 232448)


def test_the_boards_command_lists_the_profiles(capsys):
    assert main(["boards"]) == 0
    assert "sm_121" in capsys.readouterr().out

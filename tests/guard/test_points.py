"""The points at which the guard tries a nest."""

from relax_fuse.guard.points import sample


def test_a_nest_with_an_empty_axis_has_no_points_however_long_the_others_are():
    points, is_whole = sample((10**12, 0, 3), 100)
    assert (points.shape, is_whole) == ((3, 0), True)

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emrestore import UserError
from emrestore.contract.pairing import pair_halves


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


@pytest.mark.parametrize(
    ("even", "odd", "name"),
    [
        ("TS_{}_even.mrc", "TS_{}_odd.mrc", "TS_{}"),
        ("TS_{}_EVN_Vol.mrc", "TS_{}_ODD_Vol.mrc", "TS_{}_Vol"),
        ("rec_{}_half1.mrc", "rec_{}_half2.mrc", "rec_{}"),
        ("TS{}_Even.MRC", "ts{}_odd.rec", "TS{}"),
        ("TS{}_evena.mrc", "TS{}_odda.mrc", "TS{}a"),
        ("even_{}.mrc.gz", "odd_{}.mrc.gz", "{}"),
        ("seven_{}_even.mrc", "seven_{}_odd.mrc", "seven_{}"),
        ("even_{}_even.mrc", "even_{}_odd.mrc", "even_{}"),
    ],
)
@pytest.mark.parametrize("one_folder", [False, True])
def test_halves_are_paired_by_name(tmp_path, even, odd, name, one_folder):
    evens, odds = tmp_path / "a", tmp_path / ("a" if one_folder else "b")
    for number in (3, 10, 1):
        touch(evens, even.format(number), "notes.txt", "._" + even.format(number))
        touch(odds, odd.format(number))
    found = {(p.name, p.even.name, p.odd.name) for p in pair_halves([evens], [odds], [])}
    assert found == {(name.format(n), even.format(n), odd.format(n)) for n in (1, 3, 10)}


@given(st.sets(st.text("TSevnod_12 ,%[", min_size=1, max_size=6), min_size=2, max_size=5))
def test_one_name_in_two_folders_is_one_tomogram(tmp_path_factory, names):
    folder = tmp_path_factory.mktemp("names")
    touch(folder, *(f"{half}/{name}.mrc" for half in "ab" for name in names))
    pairs = pair_halves([folder / "a"], [folder / "b"], [])
    assert {p.name for p in pairs} == names
    assert all(p.even.name == p.odd.name for p in pairs)


def test_a_folder_for_each_tomogram(tmp_path):
    touch(tmp_path, *(f"TS_{n}/{half}.mrc" for n in (1, 2) for half in ("even", "odd")))
    pairs = pair_halves([tmp_path / "*/even.mrc"], [tmp_path / "*/odd.mrc"], [])
    assert [(p.name, p.odd.parent.name) for p in pairs] == [("TS_1", "TS_1"), ("TS_2", "TS_2")]


def test_lists_in_another_order_and_full_tomograms_beside_the_halves(tmp_path):
    files = touch(tmp_path, "A_even.mrc", "B_even.mrc", "B_odd.mrc", "A_odd.mrc", "A.mrc")
    for even, odd in ((files[:2], files[2:4]), ([tmp_path], [tmp_path])):
        assert [p.odd.name for p in pair_halves(even, odd, [])] == ["A_odd.mrc", "B_odd.mrc"]


def test_a_marker_inside_a_full_tomograms_name_does_not_make_it_a_half(tmp_path):
    touch(tmp_path, "seven.mrc", "seven_truth.mrc", "seven_even.mrc", "seven_odd.mrc")
    assert [p.name for p in pair_halves([tmp_path], [tmp_path], [])] == ["seven"]


def test_two_named_files_need_no_marker_but_must_not_contradict(tmp_path):
    first, second, even, odd = touch(tmp_path, "x.mrc", "y.mrc", "T1_even.mrc", "T2_odd.mrc")
    assert pair_halves([first], [second], [])[0].odd == second
    with pytest.raises(UserError, match="different tomograms"):
        pair_halves([even], [odd], [])


def test_every_half_without_a_partner_is_named(tmp_path):
    touch(tmp_path, "T1_even.mrc", "T2_even.mrc", "T2_odd.mrc", "T3_odd.mrc")
    with pytest.raises(UserError, match=r"T1_even.mrc has no odd[\s\S]*T3_odd.mrc has no even"):
        pair_halves([tmp_path / "*even*"], [tmp_path / "*odd*"], [])


def test_two_candidates_are_refused(tmp_path):
    touch(tmp_path, "a/T_even.mrc", "b/T_odd.mrc", "b/T_half2.mrc")
    with pytest.raises(UserError, match="could pair with"):
        pair_halves([tmp_path / "a"], [tmp_path / "b"], [])


def test_masks_are_paired_by_name(tmp_path):
    touch(tmp_path, *(f"T{n}_{role}.mrc" for n in (1, 2, 3) for role in ("even", "odd")))
    masks = touch(tmp_path, "m/T3_mask.mrc", "m/T1.mrc")
    pairs = pair_halves([tmp_path], [tmp_path], [tmp_path / "m"])
    assert [p.mask for p in pairs] == [masks[1], None, masks[0]]
    with pytest.raises(UserError, match=r"T9_mask\.mrc matches no tomogram"):
        pair_halves([tmp_path], [tmp_path], touch(tmp_path, "n/T9_mask.mrc"))


def test_missing_inputs_are_reported_together(tmp_path):
    with pytest.raises(UserError, match=r"--even nowhere does not exist.*\n--odd .* no MRC"):
        pair_halves([Path("nowhere")], [tmp_path], [])

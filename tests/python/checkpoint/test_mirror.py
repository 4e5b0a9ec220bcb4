"""mirror=, as a user meets it. tests/cpp/mirror has the power cuts, and a mirror that is slow."""

import gc
import shutil
import socket
import time
import warnings

import pytest

import tidemill
from checkpoint import mirrored
from checkpoint.drifting import state_at
from forked import drain, start
from integration_support import assert_same
from tidemill import Checkpointer

pytestmark = pytest.mark.filterwarnings("error:.*mirror")


@pytest.fixture
def far(tmp_path):
    return tmp_path / "far"


@pytest.fixture
def hanging():
    """Options for a server that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield {"endpoint_url": f"http://127.0.0.1:{server.getsockname()[1]}", "key": "a", "secret": "none"}


def save_all(folder, far, steps, *, restore=False, **options):
    with Checkpointer(folder, mirror=far, **options) as ckpt:
        restored = ckpt.restore(state_at(0, 4)) if restore else None
        for step in steps:
            ckpt.save(step, state_at(step, 4), metric=abs(step - 1))
            ckpt.wait(mirror=True)
    return restored


def names(folder):
    return sorted(path.name for path in folder.glob("0*"))


def damage(checkpoint):
    (file,) = checkpoint.glob("rank-0*")
    data = bytearray(file.read_bytes())
    data[100] ^= 1
    file.write_bytes(data)


def test_a_new_machine_goes_on_from_the_mirror_and_retention_counts_what_is_only_there(tmp_path, far):
    options = {"keep": 2, "keep_every": 4, "keep_best": 1, "keep_weights": 2, "differences": True}
    save_all(tmp_path / "a", far, range(1, 8), **options)
    assert names(far) == names(tmp_path / "a")
    moved = Checkpointer(tmp_path / "b", mirror=far, **options)
    assert (moved.steps(), moved.best_step()) == ([1, 3, 4, 5, 6, 7], 1)
    assert_same(moved.load(), state_at(7, 4))
    assert not (tmp_path / "b").exists()

    assert save_all(tmp_path / "b", far, [9, 10], restore=True, **options) == 7
    assert names(tmp_path / "b") == ["000008-step-9", "000009-step-10"]
    assert Checkpointer(far).steps() == moved.steps() == [1, 4, 6, 7, 9, 10]
    assert_same(moved.load(4), state_at(4, 4))
    assert_same(moved.load(7, only=["model"])["model"], state_at(7, 4)["model"])
    with pytest.raises(tidemill.Error, match="keep_weights"):
        moved.restore(state_at(0, 4), 7)
    with pytest.raises(tidemill.Error, match=r"neither .* nor its mirror .* step 2"):
        moved.load(2)


def test_an_old_node_resumes_from_the_mirror_and_a_rollback_is_the_newest_there(tmp_path, far):
    save_all(tmp_path / "a", far, [1, 2], keep=2)
    save_all(tmp_path / "b", far, [3, 4, 5], restore=True, keep=2)
    assert save_all(tmp_path / "a", far, [6], restore=True, keep=2) == 5
    save_all(tmp_path / "a", far, [4], keep=2)
    assert Checkpointer(far).steps() == [6, 4]


def test_a_run_that_has_not_seen_the_mirrors_newest_leaves_it_until_it_has_gone_further(tmp_path, far):
    save_all(tmp_path / "a", far, [1], keep=1)
    save_all(tmp_path / "b", far, [3], restore=True, keep=1)
    with Checkpointer(tmp_path / "a", mirror=far, keep=1) as ckpt:
        ckpt.save(2, state_at(2, 4))
        with (
            pytest.warns(match="not reaching"),
            pytest.raises(tidemill.Error, match=r"step 2 .* holds step 3"),
        ):
            ckpt.wait(mirror=True)
        assert names(far) == ["000002-step-3"]
        ckpt.save(4, state_at(4, 4))
    assert Checkpointer(far).steps() == [4]


def test_after_a_fork_the_higher_step_is_restored_and_the_other_branch_costs_the_mirror_nothing(
    tmp_path, far
):
    save_all(tmp_path / "a", far, [100], keep=2)
    save_all(tmp_path / "a", None, [200, 210, 220], keep=2)  # As in an outage.
    save_all(tmp_path / "b", far, [1000, 2000], restore=True, keep=2)
    with pytest.raises(tidemill.Error, match="holds step 2000"), warnings.catch_warnings(action="ignore"):
        save_all(tmp_path / "a", far, [230], keep=2)
    with Checkpointer(tmp_path / "a", mirror=far, keep=2) as ckpt:
        with pytest.warns(match="gone on separately, to steps 230 and 2000"):
            assert ckpt.restore(state_at(0, 4)) == 2000
        ckpt.lock()
    assert save_all(tmp_path / "a", far, [2100], restore=True, keep=2) == 2000
    assert Checkpointer(far).steps() == [2000, 2100]


def test_a_branch_that_went_further_becomes_the_mirrors_newest_under_a_later_name(tmp_path, far):
    save_all(tmp_path / "a", far, [100], keep=2)
    save_all(tmp_path / "b", far, [200, 210, 220], restore=True, keep=2)
    save_all(tmp_path / "a", None, [300, 400], keep=2)
    with Checkpointer(tmp_path / "a", mirror=far, keep=2) as ckpt:
        with pytest.warns(match="gone on separately"):
            assert ckpt.restore(state_at(0, 4)) == 400
        ckpt.lock()
    assert names(far)[-1] == "000005-step-400"
    for machine in "abc":
        assert Checkpointer(tmp_path / machine, mirror=far).load()["step"] == 400
    save_all(tmp_path / "a", None, [150], keep=2)  # A rollback, under an earlier name than the mirror's.
    assert save_all(tmp_path / "a", far, [160], restore=True, keep=2) == 150
    assert Checkpointer(far).load()["step"] == 160


@pytest.mark.parametrize("options", [{"keep_best": 1}, {"keep_best": 1, "keep_every": 3}])
def test_an_old_node_never_brings_back_a_step_that_another_has_replaced(tmp_path, far, options):
    def run(node, steps, metrics, back_to=None):
        with Checkpointer(tmp_path / node, mirror=far, keep=2, **options) as ckpt:
            ckpt.restore({"node": ""}, back_to)
            for step in steps:
                ckpt.save(step, {"node": node}, metric=metrics.get(step, 1))
                ckpt.wait(mirror=True)
            return ckpt.best_step(), {step: ckpt.load(step)["node"] for step in ckpt.steps()}

    run("a", [1, 2, 3], {3: 0.1})
    run("b", [3, 4, 5, 6, 7], {3: 0.9, 5: 0.5}, back_to=2)
    assert run("a", [], {})[0] == 5
    best, nodes = run("a", [8], {})
    assert (best, nodes[3]) == (5, "b" if "keep_every" in options else "a")
    assert Checkpointer(far).steps() == ([3, 5, 6, 7, 8] if "keep_every" in options else [5, 7, 8])


def test_a_restore_that_led_to_no_save_does_not_count_for_the_next_run(tmp_path, far):
    save_all(tmp_path / "a", far, [100], keep=1)
    save_all(tmp_path / "b", far, [900], restore=True, keep=1)
    with Checkpointer(tmp_path / "a", mirror=far, keep=1) as ckpt:
        assert ckpt.restore(state_at(0, 4)) == 900
        ckpt.lock()
    save_all(tmp_path / "a", None, [105], keep=1)
    with pytest.raises(tidemill.Error, match="holds step 900"), warnings.catch_warnings(action="ignore"):
        save_all(tmp_path / "a", far, [110], keep=1)
    assert Checkpointer(far).steps() == [900]


def test_loading_a_checkpoint_does_not_give_up_the_mirrors_later_steps(tmp_path, far):
    save_all(tmp_path / "a", far, [100], keep=2)
    save_all(tmp_path / "b", far, [900, 1000], restore=True, keep=2)
    ckpt = Checkpointer(tmp_path / "a", mirror=far, keep=2)
    with warnings.catch_warnings(action="ignore"):
        assert ckpt.load(100)["step"] == 100
        for step in (110, 120, 130):
            ckpt.save(step, state_at(step, 4))
            with pytest.raises(tidemill.Error, match="holds step 1000"):
                ckpt.wait(mirror=True)
            assert (ckpt.load(step)["step"], ckpt.load()["step"]) == (step, 1000)
            assert ckpt.restore(state_at(0, 4), step) == step
    with pytest.raises(tidemill.Error, match="holds step 1000"):
        ckpt.close()
    assert Checkpointer(far).steps() == [900, 1000]


def test_an_emptied_folder_begins_another_run_unless_it_restores(tmp_path, far):
    def empty():
        for name in names(tmp_path / "a"):
            shutil.rmtree(tmp_path / "a" / name)

    save_all(tmp_path / "a", far, [1], keep=1)
    empty()
    assert save_all(tmp_path / "a", far, [2], restore=True, keep=1) == 1
    empty()
    with pytest.raises(tidemill.Error, match="another run"), warnings.catch_warnings(action="ignore"):
        save_all(tmp_path / "a", far, [3], keep=1)
    assert names(far) == ["000002-step-2"]


def test_the_best_is_known_after_a_move_even_if_the_mirror_then_goes_down(tmp_path, far):
    save_all(tmp_path / "a", far, [1, 2, 3])
    ckpt = Checkpointer(tmp_path / "b", mirror=far)
    ckpt.restore(state_at(0, 4))
    far.rename(tmp_path / "aside")
    far.touch()
    ckpt.save(4, {}, metric=3)
    assert ckpt.best_step() == 1
    with pytest.raises(tidemill.Error, match="step 4 did not reach"):
        ckpt.close()


def test_a_read_from_a_mirror_that_hangs_ends_at_the_timeout(tmp_path, s3, hanging):
    ckpt = Checkpointer(tmp_path, mirror="s3://bucket/run", storage_options=hanging, mirror_timeout=0.05)
    with pytest.raises(tidemill.Error, match=r"has not answered for 0\.05 s"):
        tidemill._core.Reader.open_folder(ckpt._mirror.location.storage, "s3://bucket/run/000001-step-1")


def test_ctrl_c_while_close_waits_for_the_mirror_still_closes_everything(tmp_path, far, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    ckpt = Checkpointer(tmp_path / "a", mirror=far)
    ckpt.save(1, state_at(1, 4))
    monkeypatch.setattr(ckpt._mirror, "drain", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ckpt.close()
    save_all(tmp_path / "a", far, [2])
    assert Checkpointer(far).steps() == [1, 2]


def test_another_run_does_not_touch_the_mirror(tmp_path, far):
    save_all(tmp_path / "a", far, [1, 2])
    before = {path: path.read_bytes() for path in far.rglob("*") if path.is_file()}
    ckpt = Checkpointer(tmp_path / "b", mirror=far, keep=1)
    ckpt.save(9, state_at(9, 4))
    with pytest.raises(tidemill.Error, match=r"step 9 did not reach .* another run"):
        ckpt.close()
    with pytest.raises(tidemill.Error, match="different runs"):
        Checkpointer(tmp_path / "b", mirror=far).load()
    assert before == {path: path.read_bytes() for path in far.rglob("*") if path.is_file()}


def test_a_folder_that_exists_gains_a_mirror_or_becomes_one(tmp_path, far):
    save_all(tmp_path / "a", None, [1, 2])
    with Checkpointer(tmp_path / "a", mirror=far) as ckpt:
        ckpt.lock()
    assert Checkpointer(far).steps() == [1, 2]
    save_all(tmp_path / "plain", None, [5])
    assert save_all(tmp_path / "b", tmp_path / "plain", [6], restore=True) == 5
    assert Checkpointer(tmp_path / "plain").steps() == [5, 6]


def test_damage_on_either_side_is_passed_over_and_the_mirrors_is_repaired(tmp_path, far):
    save_all(tmp_path / "a", far, [1, 2])
    damage(tmp_path / "a/000002-step-2")
    with pytest.warns(match="passing over the damaged checkpoint of step 2"):
        assert_same(Checkpointer(tmp_path / "a", mirror=far).load(), state_at(2, 4))
    damage(far / "000002-step-2")
    with pytest.warns(match="passing over") as caught:
        assert_same(Checkpointer(tmp_path / "a", mirror=far).load(), state_at(1, 4))
    assert len(caught) == 2
    (far / "000001-step-1/rank-0.tide").unlink()
    with pytest.warns(match="passing over"), pytest.raises(tidemill.CorruptionError):
        Checkpointer(tmp_path / "b", mirror=far).load()
    save_all(tmp_path / "a", far, [3])
    assert_same(Checkpointer(far).load(1), state_at(1, 4))


def test_an_outage_warns_and_the_mirror_catches_up_by_itself(tmp_path, s3, url):
    options = {"mirror": url, "storage_options": {**s3.options, "retry_seconds": 0}, "keep": 2}
    with Checkpointer(tmp_path / "a", **options) as ckpt:
        assert ckpt.restore(state_at(0, 4)) is None
        s3.stop()
        with pytest.warns(match="not reaching the mirror"):
            for step in (1, 2):
                ckpt.save(step, state_at(step, 4)).wait()
            with pytest.raises(tidemill.Error, match="steps 1, 2 did not reach"):
                ckpt.wait(mirror=True)
        assert ckpt.steps() == [1, 2]
        assert_same(ckpt.load(), state_at(2, 4))
        with pytest.raises(tidemill.Error, match="cannot be reached"):
            Checkpointer(tmp_path / "b", **options).restore(state_at(0, 4))
        with pytest.warns(match="may hold newer"):
            assert_same(Checkpointer(tmp_path / "a", **options).load(), state_at(2, 4))
        s3.start()
        deadline = time.monotonic() + 60
        while "000001-step-1/manifest.tide" not in s3.keys(url):
            assert time.monotonic() < deadline
            time.sleep(0.05)
    state = state_at(0, 4)
    assert Checkpointer(tmp_path / "b", **options).restore(state) == 2
    assert_same(state, state_at(2, 4))


def test_a_mirror_that_hangs_holds_nothing_up_and_close_names_the_steps(tmp_path, s3, hanging):
    options = {"mirror": "s3://bucket/run", "storage_options": hanging, "mirror_timeout": 0.1}
    ckpt = Checkpointer(tmp_path / "a", keep=2, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*mirror")
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step, 4))
            ckpt.wait()
    with pytest.raises(tidemill.Error, match=r"steps 2, 3 did not reach .* has not answered"):
        ckpt.close()
    assert ckpt._mirror._core.stop(0)
    ckpt.close()
    save_all(tmp_path / "a", None, [4])
    with pytest.raises(tidemill.Error, match=r"cannot be reached: it has not answered for 0\.1 s"):
        Checkpointer(tmp_path / "b", **options).load()


def test_what_did_not_arrive_never_masks_an_exception(tmp_path, far, caplog):
    far.write_text("a file is in the way")
    with pytest.raises(ZeroDivisionError) as caught, Checkpointer(tmp_path / "a", mirror=far) as ckpt:
        ckpt.save(1, {})
        raise ZeroDivisionError
    assert "step 1 did not reach" in caught.value.__notes__[0]
    assert "step 1 did not reach" in caplog.text


def test_the_exit_waits_for_a_mirror_that_answers_and_fails_without_one(tmp_path, far, s3, hanging):
    dead = {"storage_options": hanging, "mirror_timeout": 0.1}
    (tmp_path / "dead").mkdir()
    children = [
        start(mirrored.save_and_return, tmp_path, far, {})[0],
        start(mirrored.save_and_return, tmp_path / "dead", "s3://bucket/run", dead)[0],
    ]
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 1]
    assert Checkpointer(far).steps() == [7]
    assert "step 7 did not reach the mirror" in (tmp_path / "dead/stderr").read_text()


def test_a_checkpointer_that_is_dropped_leaves_both_folders_to_the_next(tmp_path, far):
    Checkpointer(tmp_path / "a", mirror=far).save(1, state_at(1, 4))
    gc.collect()
    save_all(tmp_path / "a", far, [2])
    assert Checkpointer(far).steps() == [1, 2]


def test_a_forked_child_reads_from_the_mirror(tmp_path):
    assert drain(start(mirrored.read_in_a_fork, tmp_path)[1]) == [0]


def test_ranks_that_are_told_to_stop_all_resume_from_the_mirror(tmp_path, far):
    ranks = [start(mirrored.move_together, tmp_path, rank) for rank in (0, 1)]
    assert [drain(channel) for _, channel in ranks] == [[(4, 40)], [(4, 41)]]
    assert Checkpointer(far).steps() == [2, 3, 4, 5]


def test_both_may_be_urls_each_with_its_own_options(tmp_path, s3, url):
    folder = f"memory://{tmp_path.name}"
    save_all(folder, url, [1], mirror_options=s3.options, storage_options={"retry_seconds": 1})
    assert "000001-step-1/manifest.tide" in s3.keys(url)


def test_a_mirror_that_has_been_emptied_is_filled_again(tmp_path, far):
    with Checkpointer(tmp_path / "a", mirror=far) as ckpt:
        ckpt.save(1, {})
        ckpt.wait(mirror=True)
        shutil.rmtree(far)
        ckpt.save(2, {})
    assert Checkpointer(far).steps() == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mirror": "run"}, "are the same"),
        ({"mirror": "run/inner"}, "inside"),
        ({"mirror": "link/"}, "are the same"),
        ({"mirror": "."}, "inside"),
        ({"mirror": 3}, "a path or a URL"),
        ({"mirror": "nowhere://a"}, "cannot use nowhere://a"),
        ({"mirror": "s3://a/b", "storage_options": {"keys": 1}}, "no storage option 'keys'"),
        ({"mirror": "far", "mirror_options": {}}, "mirror_options is for"),
        ({"mirror": "far", "mirror_timeout": 0}, "mirror_timeout"),
    ],
)
def test_bad_options_are_refused_at_once(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").symlink_to("run")
    with pytest.raises(tidemill.Error, match=message):
        Checkpointer("run", **options)

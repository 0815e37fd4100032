"""Data-parallel training under a real `mpiexec`, on this machine alone."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import anydiff as ad


def launch(scenario, ranks, folder):
    folder.mkdir(exist_ok=True)
    command = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable]
    command += [Path(__file__).with_name("ranks.py"), scenario, folder]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)


def results(scenario, ranks, folder):
    done = launch(scenario, ranks, folder)
    assert done.returncode == 0, done.stderr
    return done, [dict(np.load(folder / f"{rank}.npz")) for rank in range(ranks)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return results("uneven", 1, tmp_path_factory.mktemp("alone"))[1][0]


@pytest.mark.parametrize("ranks", [2, 3])
def test_several_ranks_match_one(ranks, alone, tmp_path):
    """The batches hold 11, 11 and 1 examples, so they are uneven, and some ranks get none of the last."""
    together = results("uneven", ranks, tmp_path)[1]
    for name, expected in alone.items():
        np.testing.assert_allclose(together[0][name], expected, rtol=1e-11)
        assert all(np.array_equal(other[name], together[0][name]) for other in together)


@pytest.mark.parametrize(("ranks", "devices", "sums"), [(2, [0, 1], True), (3, [0, 1, 0], False)])
def test_ranks_on_gpus_have_their_own_and_sum_through_nccl_if_they_can(ranks, devices, sums, alone, tmp_path):
    together = results("on_gpus", ranks, tmp_path)[1]
    assert [(rank["device"], rank["sums"] > 0) for rank in together] == [(device, sums) for device in devices]
    for rank in together:
        np.testing.assert_allclose(rank["loss"], alone["mean loss"], rtol=1e-11)
        np.testing.assert_allclose(rank["w"], alone["mean w"], rtol=1e-11)


def test_only_rank_0_writes_and_prints_and_all_follow_it(tmp_path):
    done, (first, second) = results("listening", 2, tmp_path)
    assert done.stdout.splitlines() == ["epoch 1", "epoch 2"] and len(done.stderr.splitlines()) == 2
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3
    assert all(np.array_equal(second[name], array) for name, array in first.items())
    assert second["fit/learning_rate"] == 0.01 and len(second["validation"]) == 2
    batch_mean = np.random.default_rng(0).standard_normal((23, 3)).mean(0)
    np.testing.assert_allclose(second["mean"], 0.19 * batch_mean, rtol=1e-12)
    np.testing.assert_array_equal(ad.load(tmp_path / "checkpoint")["w"].value, second["w"])


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        ("failing_inside", "the disk of rank 1 is gone"),
        ("failing_between", "rank 1 trips"),
        ("exiting_between", "another rank has exited"),
        ("failing_listener", "only the listener saw it"),
        ("other_data", "[23, 22] examples"),
        ("mixing", "mixes the batch's examples"),
        ("misaligned", "mixes the batch's examples"),
        ("own_half", "no DistributedSampler"),
        ("exiting_first", "no data here"),
        ("other_epochs", "must call fit alike"),
        ("failing_first", "rank 1 trips at once"),
    ],
)
def test_one_ranks_failure_ends_all(scenario, message, tmp_path):
    done = launch(scenario, 2, tmp_path)
    assert done.returncode != 0 and message in done.stderr and not list(tmp_path.glob("* went on"))


def test_a_rank_that_fails_before_it_has_started_mpi_ends_all():
    program = """
import os, anydiff as ad
assert os.environ["PMI_RANK"] == "0", "rank 1 trips at once"
ad.Graph().fit({}, distributed=True)
"""
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-c", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode != 0 and "rank 1 trips at once" in done.stderr


def test_every_kind_of_loss_is_as_on_one_process(tmp_path):
    assert len(results("like_one_process", 3, tmp_path)[1]) == 3


def test_weights_and_statistics_are_those_of_the_whole_batch(tmp_path):
    for found in results("by_hand", 2, tmp_path)[1]:
        np.testing.assert_allclose([found["rows"], found["classes"]], [[0.4, -0.4], [-0.25, 0.25]], rtol=1e-6)
        np.testing.assert_allclose([found["mean"], found["variance"]], [[6], [104 / 3]], rtol=1e-6)


def test_a_users_kernel_sees_the_whole_batch_unless_it_is_said_to_be_separable(tmp_path):
    for found in results("kernel_loss", 2, tmp_path)[1]:
        np.testing.assert_allclose([found[n] for n in ("declared", "mean", "mixing", "separable")], [6, 6, -10, -18])
        assert max(found["seen"]) < 3


def test_each_example_counts_once_when_ranks_shuffle_in_their_own_way(tmp_path):
    assert [found["w"].tolist() for found in results("own_shuffle", 2, tmp_path)[1]] == [[1] * 12] * 2


def test_only_rank_0_need_have_listeners_and_validation(tmp_path):
    first, second = results("only_first_listens", 2, tmp_path)[1]
    assert first["epochs"].tolist() == second["epochs"].tolist() == [2, 3] and np.array_equal(first["w"], second["w"])


def test_a_nan_on_one_rank_stores_nothing_on_any(tmp_path):
    first, second = results("not_finite", 2, tmp_path)[1]
    assert first["fit/count"] == second["fit/count"] == 0 and 'placeholder "x"' in str(second["error"])


def test_all_ranks_follow_a_listener_that_freezes_a_weight(tmp_path):
    (alone,), together = results("freezing", 1, tmp_path / "one")[1], results("freezing", 2, tmp_path / "two")[1]
    for found in together:
        np.testing.assert_allclose(found["w"], alone["w"], rtol=1e-11)
        np.testing.assert_allclose(found["frozen"], alone["only_here"], rtol=1e-11)

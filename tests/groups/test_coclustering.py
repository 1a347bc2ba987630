import numpy as np
import pytest
from pytest import approx
from scipy import io, sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import rel_entr
from sklearn.metrics import adjusted_rand_score, confusion_matrix

from longplay.groups import itcc
from longplay.groups.clusters import Clusters
from longplay.groups.itcc import cocluster


def entries(matrix):
    matrix = sparse.coo_array(matrix)
    return matrix.row.astype(np.int64), matrix.col.astype(np.int64), matrix.data.astype(float)


def approximation(joint, rows, columns, clusters):
    """q(x, y) = p(x̂, ŷ) p(x | x̂) p(y | ŷ), as the paper has it."""
    blocks = np.eye(clusters[0])[rows].T @ joint @ np.eye(clusters[1])[columns]
    row_share, column_share = joint.sum(1) / blocks.sum(1)[rows], joint.sum(0) / blocks.sum(0)[columns]
    return blocks[rows][:, columns] * np.outer(row_share, column_share)


def random_joint(seed):
    counts = np.random.default_rng(seed).poisson(0.7, (30, 20)) + np.eye(30, 20) + np.eye(30, 20, -10)
    return counts / counts.sum()


@pytest.mark.slow
def test_98_percent_of_classic3_lands_in_the_right_group(shared):
    data = io.loadmat(shared / "data/classic3/classic3.mat")
    found = cocluster(*entries(data["A"]), (3, 3))
    agreement = confusion_matrix(data["labels"].ravel(), found.rows)
    assert agreement[linear_sum_assignment(agreement, maximize=True)].sum() >= 0.98 * 3891
    assert np.all(np.diff(found.losses) <= 0)


@pytest.mark.parametrize("seed", range(10))
def test_the_objective_is_the_papers_and_never_rises(seed):
    joint = random_joint(seed)
    found = cocluster(*entries(joint), (4, 3), starts=1, seed=seed)
    assert found.losses[-1] == approx(rel_entr(joint, approximation(joint, *found[:2], (4, 3))).sum())
    assert np.all(np.diff(found.losses) <= 1e-12)
    assert found.losses[-1] < found.losses[0]


@pytest.mark.parametrize("seed", range(5))
def test_the_compiled_step_moves_each_row_to_the_cluster_nearest_in_kl_divergence(seed):
    joint, rows, columns = random_joint(seed), np.arange(30) % 4, np.arange(20) % 3
    joint[10:20] *= columns == (np.arange(10) % 3)[:, None]  # rows within one cluster of columns are moved by a table
    joint[10:20, :3] += np.eye(3)[np.arange(10) % 3] / 1000
    joint /= joint.sum()
    prototypes = approximation(joint, rows, columns, (4, 3))[:4]
    profiles, prototypes = (each / each.sum(1, keepdims=True) for each in (joint, prototypes))
    nearest = rel_entr(profiles[:, None], prototypes[None]).sum(2).argmin(1)

    side = itcc._side(*entries(joint), 4)
    labels = [np.tile(each[:, None], itcc._TOGETHER).astype(np.uint8) for each in (rows, columns)]
    blocks = itcc._reassign(side, *labels, itcc._blocks(side, *labels, 12, 3), np.array([11]))[11]
    assert labels[0][:, 10].tolist() == rows.tolist(), "a descent that has settled stays as it is"
    rows = labels[0][:, 11]
    assert rows.tolist() == nearest.tolist()
    assert blocks == approx(np.eye(4)[rows].T @ joint @ np.eye(3)[columns])


@pytest.mark.parametrize("seed", range(5))
def test_planted_blocks_are_found_and_a_good_previous_result_stays(seed):
    random = np.random.default_rng(seed)
    rows, columns = np.arange(200) % 4, np.arange(120) % 4
    counts = random.poisson((0.1 + np.eye(4))[rows][:, columns])
    found = cocluster(*entries(counts), (4, 4), seed=seed)
    assert adjusted_rand_score(rows, found.rows) == adjusted_rand_score(columns, found.columns) == 1
    newcomers = np.where(np.arange(200) < 20, -1, rows)
    assert cocluster(*entries(counts), (4, 4), previous=(newcomers, columns)).rows.tolist() == rows.tolist()


def test_new_clusters_take_the_numbers_of_the_old_ones_that_they_overlap():
    old = Clusters(3, np.arange(6), np.array([0, 0, 1, 1, 2, 2]))
    new, kept = Clusters(3, np.arange(7), np.array([2, 2, 0, 1, 1, 1, 0])).renumbered(old, np.ones(7, int))
    assert new.labels.tolist() == [0, 0, 1, 2, 2, 2, 1]
    assert kept == approx([1, 1 / 2, 2 / 3])

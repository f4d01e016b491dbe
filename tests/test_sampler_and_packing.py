from argparse import Namespace
from collections import Counter
from unittest import mock

import numpy as np
import support  # noqa: F401
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from data import Collator, GroupedSampler
from vlm_ddp.dataset import splits
from vlm_ddp.dataset.index import ENTRY, Examples
from vlm_ddp.inputs import packing
from vlm_ddp.inputs.tokens import ANSWER, MEDIA, PROMPT, ImageInput, Tokens
from vlm_ddp.nets.sharing import recurrent
from vlm_ddp.nets.sharing.prefix import Tree
from vlm_ddp.run import Run

GROUPS = st.lists(st.integers(0, 12), min_size=1, max_size=60)


def examples(groups, streams=0, quotas=(None,)):
    index = np.zeros(len(groups), ENTRY)
    index["group"], index["images"], index["stream"] = groups, 1, streams
    made = Examples([], index)
    made.quotas = list(quotas)
    return made


def steps(dataset, global_batch, ranks, per_image=4, seed=0, epoch=0, offset=0):
    samplers = [
        GroupedSampler(dataset, global_batch, 3, ranks, rank, seed, per_image)
        for rank in range(ranks)
    ]
    for sampler in samplers:
        sampler.set_epoch(epoch, offset)
    return [
        np.concatenate([np.array(indices, int) for _, indices in shares]).tolist()
        for shares in zip(*samplers, strict=True)
    ]


@given(GROUPS, st.integers(1, 9), st.integers(1, 5), st.sampled_from([None, 1, 2, 4]))
def test_every_example_comes_once_and_ranks_only_divide_a_batch(
    groups, global_batch, ranks, per_image
):
    batches = steps(examples(groups), global_batch, ranks, per_image)
    assert batches == steps(examples(groups), global_batch, 1, per_image)
    assert sorted(n for batch in batches for n in batch) == list(range(len(groups)))
    assert all(len(batch) == global_batch for batch in batches[:-1])


@given(GROUPS, st.integers(1, 9), st.integers(0, 59))
def test_the_order_depends_neither_on_the_batch_size_nor_on_where_it_is_entered(
    groups, global_batch, offset
):
    (whole,) = steps(examples(groups), 100, 1)
    offset %= len(groups)
    assert [
        n for batch in steps(examples(groups), global_batch, 2, offset=offset) for n in batch
    ] == whole[offset:]


@given(GROUPS, st.integers(1, 6))
def test_an_images_questions_come_in_as_few_runs_as_allowed(groups, per_image):
    order = np.array(groups)[steps(examples(groups), 100, 1, per_image)[0]]
    runs = Counter(order[np.append(True, np.diff(order) != 0)].tolist())
    assert all(runs[group] <= -(-count // per_image) for group, count in Counter(groups).items())


def test_each_epoch_and_each_seed_has_its_own_order_and_one_question_per_image_is_a_plain_shuffle():
    dataset = examples(np.arange(400) // 4)
    orders = [
        steps(dataset, 400, 1, seed=seed, epoch=epoch)[0] for seed in (0, 1) for epoch in (0, 1)
    ]
    assert len(set(map(tuple, orders))) == 4
    assert (np.diff(dataset.groups[steps(dataset, 400, 1, per_image=1)[0]]) == 0).mean() < 0.05


def test_work_is_balanced_where_equal_counts_would_not_be():
    dataset = examples([0, 1, 2, 3, 4, 5, *[6] * 6])
    assert GroupedSampler(dataset, 12, 12, 2, 0).cuts(np.arange(12)).tolist() == [0, 4, 12]
    assert GroupedSampler(examples(np.arange(12) // 3), 12, 6, 2, 0).cuts(
        np.arange(12)
    ).tolist() == [0, 6, 12]


@given(GROUPS, st.integers(1, 6), st.integers(1, 25))
def test_an_image_that_comes_again_is_marked_for_the_cache(groups, global_batch, total_steps):
    dataset, run = examples(groups), Run(Namespace(exit_after_minutes=None))
    run.epoch_size, run.global_batch, run.total_steps = len(groups), global_batch, total_steps
    args = Namespace(augment=False)
    collator = Collator(dataset, None, args, 3, training=True, last_epoch=run.last_epoch())
    sampler, seen = GroupedSampler(dataset, global_batch, 3, 1, 0, 0, 2), []
    for epoch in range(total_steps):
        sampler.set_epoch(epoch, max_steps=total_steps - len(seen))
        seen += list(sampler)
    assert len(seen) == total_steps and seen[-1][0] == run.last_epoch()
    for step, (epoch, indices) in enumerate(seen):
        later = {groups[index] for _, others in seen[step + 1 :] for index in others}
        assert all(collator.will_recur(index, epoch) for index in indices if groups[index] in later)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 4))
def test_a_mixture_keeps_its_quotas_and_repeats_nothing_before_all_has_come(first, second, ranks):
    dataset = examples(np.arange(17) // 2, streams=[0] * 10 + [1] * 7, quotas=[first, second])
    counts = np.zeros(17, int)
    for epoch in range(4):
        batches = steps(dataset, 5, ranks, epoch=epoch)
        assert batches == steps(dataset, 5, 1, epoch=epoch)
        np.add.at(counts, [n for batch in batches for n in batch], 1)
        assert (counts[:10].sum(), counts[10:].sum()) == (first * (epoch + 1), second * (epoch + 1))
        assert np.ptp(counts[:10]) <= 1 and np.ptp(counts[10:]) <= 1


@given(GROUPS, st.integers(1, 60))
def test_subsets_go_by_image(groups, limit):
    subset = splits.subset(examples(groups), limit)
    assert len(subset) == min(limit, len(groups))
    assert (
        sum(count < groups.count(group) for group, count in Counter(subset.groups.tolist()).items())
        <= 1
    )


def test_a_subset_is_not_the_first_rows():
    assert splits.subset(examples(np.arange(1000)), 50).groups.mean() > 300


TEXT = st.lists(st.integers(1, 3), max_size=5)
SEQUENCES = st.lists(
    st.tuples(TEXT, st.lists(st.integers(0, 2), max_size=2), TEXT, TEXT), min_size=1, max_size=12
)


@given(SEQUENCES)
def test_each_packed_token_sees_exactly_its_own_sequence(shapes):
    sizes = [3 + 70 * n for n in range(3)]
    images = [ImageInput(str(n), [9] * size, placed=size) for n, size in enumerate(sizes)]
    sequences = []
    for before, shown, question, answer in shapes:
        places = [9] * sum(sizes[n] for n in shown)
        ids = np.array([7, *before, *places, *question, *answer, 5])
        lengths = [1 + len(before), len(places), len(question), len(answer) + 1]
        kinds = np.repeat([PROMPT, MEDIA, PROMPT, ANSWER], lengths)
        sequences.append(Tokens(ids, kinds, [images[n] for n in shown]))
    row = packing.pack(sequences, images)
    blocks = Tree(row).blocks(lambda queries, keys: keys <= queries, is_causal=False)
    visible = torch.block_diag(*(block.mask for block in blocks))

    image_at = {}  # each image's first place in the row
    for sequence, path in zip(sequences, row.paths, strict=True):
        assert row.ids[path].tolist() == sequence.ids[:-1].tolist()
        for depth, place in enumerate(path):
            assert visible[place].nonzero()[:, 0].tolist() == path[: depth + 1].tolist()
        for start, image in zip(sequence.image_starts(), sequence.images, strict=True):
            assert image_at.setdefault(path[start], image.key) == image.key
    assert [image_at[place] for place in sorted(image_at)] == list(map(str, row.image_order))
    assert row.targets.tolist() == [token for s in sequences for token in s.ids[s.trains]]
    assert torch.equal(visible.sum(1) - 1, row.depths)

    masks = []  # under a causal rule, only the branches have one
    for lead, mask in Tree(row).blocks(None, is_causal=True):
        masks.append(torch.cat([torch.ones(lead, mask.shape[1]).tril().bool(), mask]))
    assert torch.equal(torch.block_diag(*masks), visible)

    length = len(row.ids)
    for packed in (row, packing.pack(sequences, images, pad_token=1)):
        if packed.runs:
            assert torch.equal(
                seen_in_runs(packed)[:length], F.pad(visible, (0, len(packed.ids) - length))
            )

    def running_sum(hidden, cache):  # a recurrent layer
        sums = hidden.cumsum(1) + (0 if cache.recurrent is None else cache.recurrent)
        cache.recurrent = sums[:, -1:]
        return sums

    for needs_states in (False, True):
        with mock.patch.object(recurrent, "TRUNK_STEP", 2):
            schedule = recurrent.Schedule(row, needs_states)
        output, states = schedule.run(running_sum, torch.eye(length)[None])
        assert torch.equal(output[0], visible.float())
    assert torch.equal(states.recurrent[:, 0], visible[row.lasts].float())


def seen_in_runs(row):
    """As FlashAttention reads them: a run's last query sees its last key."""
    seen = torch.zeros(len(row.ids), len(row.ids), dtype=torch.bool)
    query_starts, key_starts, places, _ = row.runs
    assert query_starts[-1] == len(row.ids) and key_starts[-1] == len(places)
    for n in range(len(query_starts) - 1):
        for query in range(query_starts[n], query_starts[n + 1]):
            last_key = key_starts[n + 1] - (query_starts[n + 1] - query)
            assert last_key >= key_starts[n]
            seen[query, places[key_starts[n] : last_key + 1]] = True
    return seen

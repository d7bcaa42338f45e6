import random

import torch

from lightning_ckpt.shard import Box, Shard, flat_boxes, tiles_exactly


def random_tiling(box, rng):
    dims = [dim for dim, size in enumerate(box.shape) if size > 1]
    if not dims or rng.random() < 0.2:
        return [box]
    dim = rng.choice(dims)
    cut = rng.randrange(1, box.shape[dim])
    near = Box(box.offset, changed(box.shape, dim, cut))
    far = Box(changed(box.offset, dim, box.offset[dim] + cut), changed(box.shape, dim, box.shape[dim] - cut))
    return random_tiling(near, rng) + random_tiling(far, rng)


def changed(values, dim, value):
    return (*values[:dim], value, *values[dim + 1 :])


def counts_as_exact(shape, boxes):
    counts = torch.zeros([size + 1 for size in shape])
    for offset, size in boxes:
        counts[tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))] += 1
    return bool(counts[tuple(map(slice, shape))].eq(1).all()) and counts.sum() == torch.Size(shape).numel()


def test_tiling_agrees_with_counting_every_element():
    rng, verdicts = random.Random(0), set()
    for _ in range(2000):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(0, 3)))
        boxes = random_tiling(Box((0,) * len(shape), shape), rng)
        for index in rng.sample(range(len(boxes)), min(len(boxes), rng.randint(0, 2))):  # moves keep the volume
            size = boxes[index].shape
            boxes[index] = Box(tuple(rng.randint(0, n + 1 - m) for n, m in zip(shape, size, strict=True)), size)
        verdicts.add(verdict := tiles_exactly(shape, boxes))
        assert verdict == counts_as_exact(shape, boxes), (shape, boxes)
    assert verdicts == {True, False}


def test_the_boxes_of_a_flat_range_hold_its_elements_in_order():
    rng = random.Random(0)
    for _ in range(2000):
        shape = tuple(rng.randint(1, 4) for _ in range(rng.randint(0, 4)))
        ruler = torch.arange(torch.Size(shape).numel()).view(shape)
        start, stop = sorted(rng.randint(0, ruler.numel()) for _ in range(2))
        boxes = flat_boxes(shape, start, stop)
        parts = [Shard((0,) * len(shape), ruler).within(box).flatten().tolist() for box in boxes]
        assert [index for part in parts for index in part] == list(range(start, stop))
        assert all(parts)
        assert len(boxes) <= max(1, 2 * len(shape) - 1)

"""Synthetic data sets with known modes: shapes, single modes and edge cases. Noise has the label -1."""

from collections.abc import Callable

import numpy as np

from summaries.core.microclusters import Floats, Ints

type LabelledData = tuple[Floats, Ints]
type DatasetFactory = Callable[[np.random.Generator], LabelledData]


def shuffle_modes(rng: np.random.Generator, modes: list[Floats], noise_fraction: float = 0.0) -> LabelledData:
    """Label each array of `modes` by its index, add `noise_fraction` of uniform noise, and shuffle."""
    values = np.concatenate(modes)
    labels = np.repeat(np.arange(len(modes)), [len(mode) for mode in modes])
    low, high, count = values.min(axis=0), values.max(axis=0), int(noise_fraction * len(values))
    noise = rng.uniform(low - 0.05 * (high - low), high + 0.05 * (high - low), (count, len(low)))
    order = rng.permutation(len(values) + count)
    return np.concatenate([values, noise])[order], np.append(labels, [-1] * count).astype(int)[order]


def _sample_arc(rng, count, radius, noise, turns=(0.0, 1.0), centre=(0.0, 0.0)) -> Floats:
    angle = 2 * np.pi * rng.uniform(*turns, count)
    return radius * np.c_[np.cos(angle), np.sin(angle)] + centre + rng.normal(0, noise, (count, 2))


def _sample_box(rng, count, left, bottom, right, top) -> Floats:
    return rng.uniform((left, bottom), (right, top), (count, 2))


def make_blobs(rng, counts=(1500, 1000, 500), channel_count=3, separation=12.0) -> LabelledData:
    """Generate unit Gaussians whose two nearest means are `separation` apart."""
    centres = rng.normal(size=(len(counts), channel_count))
    centres[:, 0] = rng.permutation(len(counts))
    distances = np.linalg.norm(centres[:, None] - centres, axis=2)
    centres *= separation / distances[distances > 0].min()
    return shuffle_modes(
        rng, [rng.normal(c, 1, (n, channel_count)) for c, n in zip(centres, counts, strict=True)]
    )


def make_moons(rng, count=1500, noise=0.07) -> LabelledData:
    upper = _sample_arc(rng, count // 2, 1, noise, (0, 0.5))
    return shuffle_modes(rng, [upper, _sample_arc(rng, count // 2, 1, noise, (0.5, 1), (1, 0.5))])


def make_rings(rng, count=3000) -> LabelledData:
    return shuffle_modes(rng, [_sample_arc(rng, count * r // 6, r, 0.09) for r in (1, 2, 3)])


def make_spirals(rng, count=1500, arm_count=2, noise=0.25) -> LabelledData:
    modes = []
    for arm in range(arm_count):
        radius = 2 + 9 * np.linspace(0, 1, count // arm_count) ** 0.7
        angle = radius + 2 * np.pi * arm / arm_count
        modes.append(radius[:, None] * np.c_[np.cos(angle), np.sin(angle)])
    return shuffle_modes(rng, [mode + rng.normal(0, noise, mode.shape) for mode in modes])


def make_chain_links(rng, count=1200) -> LabelledData:
    first, second = (
        np.c_[_sample_arc(rng, count // 2, 1, 0.08), rng.normal(0, 0.08, count // 2)] for _ in "ab"
    )
    return shuffle_modes(rng, [first, second[:, [0, 2, 1]] + [1, 0, 0]])


def make_lattice(rng, side_count=5, count_per_mode=120, separation=5.0) -> LabelledData:
    centres = separation * (
        np.argwhere(np.ones((side_count, side_count)))
        + rng.uniform(-0.08, 0.08, (side_count * side_count, 2))
    )
    return shuffle_modes(rng, [rng.normal(centre, 1, (count_per_mode, 2)) for centre in centres])


def make_stripes(rng) -> LabelledData:
    shear = np.array([[4.0, 3.0], [-0.25, 0.33]])
    return shuffle_modes(rng, [(rng.normal(size=(500, 2)) + np.array([0, 8 * k])) @ shear for k in range(3)])


def make_uneven_blobs(rng) -> LabelledData:
    sizes = [((0, 0), 0.3, 2000), ((2.4, 0), 0.3, 2000), ((12, 3), 1.6, 200), ((4, 12), 1.0, 100)]
    return shuffle_modes(rng, [rng.normal(centre, spread, (n, 2)) for centre, spread, n in sizes])


def make_plates(rng, density=130, noise_fraction=0.1) -> LabelledData:
    """Generate rectangular, concave and nested shapes with narrow gaps, in uniform noise."""
    boxes = [
        [(0, 0, 1, 6), (1, 0, 4, 1), (1, 5, 4, 6)],
        [(1.6, 1.6, 6, 4.4)],
        [(6.6, 0, 7.4, 6)],
        [(0, 6.6, 12, 7.3)],
    ]
    modes = [
        np.concatenate([_sample_box(rng, int(density * (b[2] - b[0]) * (b[3] - b[1])), *b) for b in shape])
        for shape in boxes
    ]
    modes += [
        _sample_arc(rng, 8 * density, 1.8, 0.16, centre=(10.3, 3)),
        _sample_arc(rng, 2 * density, 0.3, 0.2, centre=(10.3, 3)),
    ]
    return shuffle_modes(rng, modes, noise_fraction)


def make_dumbbell(rng) -> LabelledData:
    bar = np.c_[np.linspace(2, 4, 10), rng.normal(1, 0.04, 10)]
    left, right = (
        np.r_[_sample_box(rng, 250, 0, 0, 2, 2), bar[:5]],
        np.r_[_sample_box(rng, 250, 4, 0, 6, 2), bar[5:]],
    )
    return shuffle_modes(rng, [left, right, _sample_box(rng, 50, 2.5, 3, 3.5, 4)])


def make_scattered_blobs(rng, count=15, count_per_mode=330, separation=3.6) -> LabelledData:
    """Generate `count` overlapping Gaussians with random deviations."""
    centres = [np.zeros(2)]
    while len(centres) < count:
        centre = rng.uniform(-0.6, 0.6, 2) * separation * count**0.5
        if np.linalg.norm(centres - centre, axis=1).min() > separation:
            centres.append(centre)
    return shuffle_modes(
        rng, [rng.normal(c, rng.uniform(0.7, 1.05, 2), (count_per_mode, 2)) for c in centres]
    )


def make_shell(rng) -> LabelledData:
    outer = rng.normal(size=(400, 3))
    outer *= rng.normal(50, 1, (400, 1)) / np.linalg.norm(outer, axis=1, keepdims=True)
    return shuffle_modes(rng, [rng.normal(0, 4, (400, 3)), outer])


def make_diamonds(rng) -> LabelledData:
    rotation = np.array([[1, 1], [1, -1]]) / 2
    return shuffle_modes(rng, [rng.uniform(-1, 1, (400, 2)) @ rotation + [shift, 0] for shift in (0, 2.05)])


def make_cup(rng) -> LabelledData:
    """Generate a small Gaussian inside the concavity of an arc."""
    return shuffle_modes(
        rng, [_sample_arc(rng, 200, 4.6, 0.5, (0.56, 0.94)), rng.normal((0, -0.8), 0.8, (120, 2))]
    )


def make_slabs(rng) -> LabelledData:
    return shuffle_modes(rng, [_sample_box(rng, 500, 0, 0, 2, 3), _sample_box(rng, 500, 2.3, 0, 4.3, 3)])


def make_tetrahedron(rng) -> LabelledData:
    corners = 1.75 * np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)])
    return shuffle_modes(rng, [rng.normal(corner, 1, (100, 3)) for corner in corners])


def make_uneven_moons(rng) -> LabelledData:
    sparse = _sample_arc(rng, 110, 1, 0.1, (0, 0.5))
    return shuffle_modes(rng, [sparse, _sample_arc(rng, 400, 1, 0.06, (0.5, 1), (1, 0.45))])


SHAPES: dict[str, DatasetFactory] = {
    "moons": make_moons,
    "few moons": lambda rng: make_moons(rng, 240, 0.06),
    "rings": make_rings,
    "few rings": lambda rng: make_rings(rng, 720),
    "spirals": make_spirals,
    "thin spirals": lambda rng: make_spirals(rng, 450, 3, 0.05),
    "links": make_chain_links,
    "lattice": make_lattice,
    "small lattice": lambda rng: make_lattice(rng, 4, 40, 6.5),
    "stripes": make_stripes,
    "uneven": make_uneven_blobs,
    "plates": make_plates,
    "many plates": lambda rng: make_plates(rng, 1200),
    "dumbbell": make_dumbbell,
    "scattered": make_scattered_blobs,
    "fifty": lambda rng: make_scattered_blobs(rng, 50, 150, 4.2),
    "shell": make_shell,
    "diamonds": make_diamonds,
    "cup": make_cup,
    "slabs": make_slabs,
    "tetrahedron": make_tetrahedron,
    "thick and thin": make_uneven_moons,
    "touching": lambda rng: make_blobs(rng, (2000, 2000, 1000), 2, 4.5),
}


def _label_as_one_mode(values: Floats) -> LabelledData:
    return values, np.zeros(len(values), int)


def _make_drifting_mode(rng, drift: Floats, channel_count=3) -> LabelledData:
    values = rng.normal(size=(len(drift), channel_count))
    values[:, :2] += drift[:, None] * [1.0, -0.6]
    return _label_as_one_mode(values)


def _make_autocorrelated_mode(rng, count=5000, channel_count=3, correlation_length=200) -> LabelledData:
    kernel = np.exp(-np.arange(5 * correlation_length) / correlation_length)
    innovations = rng.normal(size=(channel_count, count + len(kernel) - 1))
    return _label_as_one_mode(np.array([np.convolve(row, kernel, "valid") for row in innovations]).T)


SINGLE_MODE_CASES: dict[str, DatasetFactory] = {
    "30 readings": lambda rng: _label_as_one_mode(rng.normal(size=(30, 2))),
    "200 readings": lambda rng: _label_as_one_mode(rng.normal(size=(200, 4))),
    "one channel": lambda rng: _label_as_one_mode(rng.normal(size=(2000, 1))),
    "normal": lambda rng: _label_as_one_mode(rng.normal(size=(2000, 2))),
    "many readings": lambda rng: _label_as_one_mode(rng.normal(size=(200_000, 6))),
    "40 channels": lambda rng: _label_as_one_mode(rng.normal(size=(3000, 40))),
    "flat": lambda rng: _label_as_one_mode(rng.uniform(size=(2000, 2))),
    "flat line": lambda rng: _label_as_one_mode(rng.uniform(size=(1500, 1))),
    "skewed": lambda rng: _label_as_one_mode(rng.lognormal(size=(5000, 3))),
    "heavy tails": lambda rng: _label_as_one_mode(rng.standard_t(2, size=(5000, 3))),
    "rounded": lambda rng: _label_as_one_mode(rng.normal(0.3, 0.7, (5000, 3)).round()),
    "half rounded": lambda rng: _label_as_one_mode(
        np.c_[rng.normal(0, 1.5, 5000).round(), rng.normal(size=5000)]
    ),
    "quantization noise": lambda rng: _label_as_one_mode(rng.normal(0.4, 0.25, (3000, 2)).round()),
    "ramp": lambda rng: _make_drifting_mode(rng, np.linspace(0, 30, 10_000)),
    "daily cycle": lambda rng: _make_drifting_mode(rng, 12 * np.sin(np.linspace(0, 6 * np.pi, 10_000))),
    "autocorrelated": _make_autocorrelated_mode,
    "autocorrelated pair": lambda rng: _make_autocorrelated_mode(rng, channel_count=2),
}


def _append_columns(
    make_base: DatasetFactory, make_columns: Callable[[np.random.Generator, int], Floats]
) -> DatasetFactory:
    def make_dataset(rng):
        values, labels = make_base(rng)
        return np.c_[values, make_columns(rng, len(values))], labels

    return make_dataset


def _transform_values(
    make_base: DatasetFactory, transform: Callable[[np.random.Generator, Floats], Floats]
) -> DatasetFactory:
    def make_dataset(rng):
        values, labels = make_base(rng)
        return transform(rng, values), labels

    return make_dataset


def _inject_outlier(rng, values: Floats) -> Floats:
    values[rng.integers(len(values)), 0] = 1e9
    return values


def _make_rare_close_mode(rng, count=20_000) -> LabelledData:
    """Generate a 2% mode that differs in one channel, whose deviation a distant mode inflates."""
    centres, fractions = [(0, 0, 0, 0), (100, 60, 0, 0), (10, 0, 0, 0)], (0.58, 0.4, 0.02)
    modes = [
        rng.normal(c, 1, (int(count * fraction), 4)) for c, fraction in zip(centres, fractions, strict=True)
    ]
    return shuffle_modes(rng, modes)


EDGE_CASES: dict[str, DatasetFactory] = {
    "constant channel": _append_columns(make_moons, lambda _, n: np.full(n, 101_325.0)),
    "noise channel": _append_columns(make_moons, lambda rng, n: rng.normal(size=n)),
    "20 noise channels": _append_columns(make_blobs, lambda rng, n: rng.normal(size=(n, 20))),
    "noise channel, many readings": _append_columns(
        lambda rng: make_blobs(rng, (10_000, 6000, 4000), 2, 10), lambda rng, n: rng.normal(size=n)
    ),
    "autocorrelated channel": _append_columns(
        make_moons, lambda rng, n: _make_autocorrelated_mode(rng, n, 1, 50)[0]
    ),
    "2% in one of six": _append_columns(
        lambda rng: make_blobs(rng, (735, 15), 1, 12), lambda rng, n: rng.normal(size=(n, 5))
    ),
    "outlier in rings": _transform_values(lambda rng: make_rings(rng, 20_000), _inject_outlier),
    "on/off channel": _append_columns(make_blobs, lambda rng, n: 1.0 * (rng.random(n) < 0.3)),
    "moons and on/off": _append_columns(make_moons, lambda rng, n: 1.0 * (rng.random(n) < 0.5)),
    "coarse steps": _transform_values(make_blobs, lambda _, values: (values / 2.5).round()),
    "one coarse channel": _transform_values(make_blobs, lambda _, v: np.c_[(v[:, 0] / 3).round(), v[:, 1:]]),
    "coarse moons": _transform_values(make_moons, lambda _, values: values.round(1)),
    "missing values": _transform_values(
        make_blobs, lambda rng, v: np.where(rng.random(v.shape) < 0.15, np.nan, v)
    ),
    "gaps in moons": _transform_values(
        make_moons, lambda rng, v: np.where(rng.random(v.shape) < 0.05, np.nan, v)
    ),
    "outlier": _transform_values(make_moons, _inject_outlier),
    "2% state": lambda rng: make_blobs(rng, (6000, 3800, 200), 4, 9),
    "2% of 500": lambda rng: make_blobs(rng, (490, 10), 3, 12),
    "2% of many": lambda rng: make_blobs(rng, (196_000, 4000), 6, 8),
    "2% in one channel": _make_rare_close_mode,
    "30 readings": lambda rng: make_blobs(rng, (18, 12), 2),
    "one channel": lambda rng: make_blobs(rng, (1500, 1000, 500), 1, 7),
    "twelve states": lambda rng: make_blobs(rng, (1500,) * 12, 8, 10),
    "100 channels": lambda rng: make_blobs(rng, (800, 600, 300), 100, 40),
    "1,000 channels": lambda rng: make_blobs(rng, (300, 200, 100), 1000, 120),
}

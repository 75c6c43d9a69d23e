"""The density-peaks decision graph of a sketch, as JSON or SVG."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from edgesketch.outputs import write_file
from summaries.methods.density_peaks import Peaks
from summaries.sketch import Sketch
from transport.errors import UserError

_WIDTH, _HEIGHT = 720, 480
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 690, 60, 420
_MODE_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b3294", "#8c510a")
_NO_MODE_COLOUR = "#888888"
_ROLE_STYLES = frozendict(
    member='r="2" fill="{0}" fill-opacity="0.5"',
    outlier='r="3.5" fill="none" stroke="{0}"',
    centre='r="4" fill="{0}"',
)


def compute_points(sketch: Sketch) -> list[dict[str, Any]]:
    """Return, for each micro-cluster of `sketch`, its ρ, δ, role, cell kind, mode, weight and centre."""
    graph = (sketch.method if isinstance(sketch.method, Peaks) else Peaks()).decision_graph(sketch.table())
    centres = graph.rows.centres
    modes = sketch.predict(centres)
    return [
        {
            "rho": graph.rho.item(row),
            "delta": graph.delta.item(row),
            "role": graph.roles[row],
            "cell": graph.cell_kinds[row],
            "mode": modes.item(row) if modes[row] > 0 else None,
            "weight": graph.rows.weight.item(row),
            "place": {name: x for name, x in zip(sketch.channels, centre, strict=True) if not math.isnan(x)},
        }
        for row, centre in enumerate(centres.tolist())
    ]


def check_output_path(path: Path) -> None:
    """Raise UserError unless `path` ends in .json or .svg."""
    if path.suffix.lower() not in (".json", ".svg"):
        raise UserError(f"Cannot tell what to write to {path}. End its name in .json or .svg.")


def write_decision_graph(sketch: Sketch, path: Path) -> None:
    """Write the decision graph of `sketch` to `path`, in the format that its suffix names."""
    check_output_path(path)
    points = compute_points(sketch)
    is_json = path.suffix.lower() == ".json"
    write_file(path, msgspec.json.encode({"points": points}) if is_json else render_svg(points).encode())


def render_svg(points: list[dict[str, Any]]) -> str:
    """Plot δ against ρ. The ρ axis is logarithmic, since densities can differ by a factor of 1,000."""
    log_rhos = [math.log10(max(point["rho"], 0.1)) for point in points]
    min_power = math.floor(min(log_rhos))
    max_power = max(math.ceil(max(log_rhos)), min_power + 1)
    # Outliers are clipped to the top edge, so that they do not compress the δ axis.
    max_delta = 1.1 * max(point["delta"] for point in points if point["role"] != "outlier") or 1.0

    def scale_x(log_rho: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (log_rho - min_power) / (max_power - min_power)

    def scale_y(delta: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * min(delta / max_delta, 1.0)

    elements = [*_render_axes()]
    elements += [
        _render_label(scale_x(power), _BOTTOM + 18, f"{10.0**power:,g}")
        for power in range(min_power, max_power + 1)
    ]
    elements += [
        _render_label(_LEFT - 8, scale_y(delta) + 4, f"{delta:g}", "end")
        for delta in _compute_ticks(max_delta)
    ]
    labelled_modes = set()
    for log_rho, point in sorted(zip(log_rhos, points, strict=True), key=lambda pair: -pair[0]):
        x, y, mode = scale_x(log_rho), scale_y(point["delta"]), point["mode"]
        colour = _MODE_COLOURS[(mode - 1) % len(_MODE_COLOURS)] if mode else _NO_MODE_COLOUR
        elements.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" {_ROLE_STYLES[point["role"]].format(colour)}/>')
        if mode and mode not in labelled_modes:
            labelled_modes.add(mode)
            elements.append(_render_label(x - 8, y + 4, f"mode {mode}", "end"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        f'font-family="sans-serif" font-size="12">\n{"\n".join(elements)}\n</svg>\n'
    )


def _render_axes() -> Iterator[str]:
    middle = (_LEFT + _RIGHT) / 2
    yield f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>'
    yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="black"/>'
    yield _render_label(middle, 22, "Decision graph: a mode's peak is dense, and far from anything denser")
    yield _render_label(middle, 42, "● a centre within a cell  ○ an outlier  • any other row")
    yield _render_label(middle, _BOTTOM + 42, "ρ: readings within the cutoff")
    yield f'<g transform="rotate(-90)">{_render_label(-_HEIGHT / 2, 22, "δ: distance to a denser row")}</g>'


def _compute_ticks(max_delta: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(max_delta / 2))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if max_delta / (power * multiple) <= 6)
    return [step * count for count in range(int(max_delta / step) + 1)]


def _render_label(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'

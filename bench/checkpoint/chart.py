"""Draws the README's chart: a panel of bars for each figure, on a shared scale of seconds."""

from collections.abc import Mapping
from html import escape

PANELS = {
    "stall, long step": "Training stands still",
    "to durable": "Time until durable",
    "cold restore": "Time to restore",
}
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 130, 230, 160, 26, 40


def chart(seconds: Mapping[str, Mapping[str, float]]) -> str:
    longest = max(row[column] for row in seconds.values() for column in PANELS)
    width, height = LABEL_WIDTH + PANEL_WIDTH * len(PANELS), TOP + ROW_HEIGHT * len(seconds) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for panel, (column, title) in enumerate(PANELS.items()):
        x = LABEL_WIDTH + panel * PANEL_WIDTH
        parts.append(f'<text x="{x}" y="24" font-weight="bold">{title}</text>')
        for line, (name, row) in enumerate(seconds.items()):
            y = TOP + line * ROW_HEIGHT
            length = max(1.0, BAR_WIDTH * row[column] / longest)
            colour = "#0969da" if name == "tidemill" else "#afb8c1"
            if panel == 0:
                parts.append(f'<text x="{x - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>')
            parts.append(f'<text x="{x + length + 6:.1f}" y="{y + 14}">{row[column]:.2g} s</text>')
    return "\n".join([*parts, "</svg>\n"])

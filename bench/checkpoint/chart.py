"""Draws the README's chart: a panel of bars for each figure, above a caption that says what was measured."""

from collections.abc import Mapping
from html import escape

# A column's title and unit. Panels with the same unit share a scale.
PANELS = {
    "stall, long step": ("Training is blocked", "s"),
    "to durable": ("Time until durable", "s"),
    "cold restore": ("Time to restore", "s"),
    "GB": ("Stored bytes", "GB"),
}
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 130, 190, 120, 26, 40


def chart(figures: Mapping[str, Mapping[str, float]], state_gb: float, hardware: str) -> str:
    caption = [
        f"One checkpoint of {state_gb:.2f} GB of float32 weights and AdamW state. Shorter is better.",
        f"Measured on {hardware}.",
        "Blocked time is for a long step, where tidemill can read the state during forward and backward.",
    ]
    bottom = TOP + ROW_HEIGHT * len(figures)
    width, height = LABEL_WIDTH + PANEL_WIDTH * len(PANELS), bottom + 18 * len(caption) + 14
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
    ]
    for panel, (column, (title, unit)) in enumerate(PANELS.items()):
        x = LABEL_WIDTH + panel * PANEL_WIDTH
        longest = max(row[each] for row in figures.values() for each in PANELS if PANELS[each][1] == unit)
        parts.append(f'<text x="{x}" y="24" font-weight="bold">{title}</text>')
        for line, (name, row) in enumerate(figures.items()):
            y = TOP + line * ROW_HEIGHT
            length = max(1.0, BAR_WIDTH * row[column] / longest)
            colour = "#0969da" if name == "tidemill" else "#afb8c1"
            if panel == 0:
                parts.append(f'<text x="{x - 10}" y="{y + 14}" text-anchor="end">{escape(name)}</text>')
            parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>')
            value = f"{row[column]:.{3 if row[column] < 0.1 else 2}f} {unit}"
            parts.append(f'<text x="{x + length + 6:.1f}" y="{y + 14}">{value}</text>')
    for line, text in enumerate(caption, 1):
        parts.append(f'<text x="10" y="{bottom + 18 * line}" fill="#59636e">{escape(text)}</text>')
    return "\n".join([*parts, "</svg>\n"])

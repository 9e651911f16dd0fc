"""Seconds as bars, in SVG."""

from html import escape

COLOURS = {"parallel copy": "#999999", "streamconv": "#0072b2", "peer": "#e69f00"}
LEFT, WIDTH, BAR = 290, 440, 11


def svg(rows):
    """`rows` gives each title its seconds, in the order of COLOURS."""
    scale = WIDTH / max(max(seconds) for seconds in rows.values())
    height = 40 + 4 * BAR * len(rows)
    parts = [f'<rect width="790" height="{height}" fill="white"/>']
    for number, (name, colour) in enumerate(COLOURS.items()):
        parts.append(f'<text x="{LEFT + 110 * number}" y="18" fill="{colour}" font-weight="bold">{name}</text>')
    for row, (title, seconds) in enumerate(rows.items()):
        top = 32 + 4 * BAR * row
        parts.append(f'<text x="{LEFT - 8}" y="{top + 2 * BAR}" text-anchor="end">{escape(title)}</text>')
        for number, (value, colour) in enumerate(zip(seconds, COLOURS.values(), strict=True)):
            y, length = top + BAR * number, round(value * scale)
            parts.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{colour}"/>')
            parts.append(f'<text x="{LEFT + length + 4}" y="{y + BAR - 2}" font-size="10">{value:.2f} s</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="790" height="{height}" style="font: 13px sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])

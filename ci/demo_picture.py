"""Draw the README's picture from a real run: `make -s demo 2>&1 | python ci/demo_picture.py > docs/demo.svg`."""

import sys
import textwrap
from html import escape

COLUMNS = 124
CHARACTER_WIDTH, LINE_HEIGHT, MARGIN = 7.3, 17, 14  # pixels, at a font size of 12


def picture(output: str) -> str:
    lines = [part for line in output.splitlines() for part in textwrap.wrap(line, COLUMNS) or [""]]
    lines = ["$ make demo", *lines]
    width = round(2 * MARGIN + CHARACTER_WIDTH * max(map(len, lines)))
    height = 2 * MARGIN + LINE_HEIGHT * len(lines)
    box = f"0 0 {width} {height}"
    texts = (
        f'<text x="{MARGIN}" y="{MARGIN + 12 + LINE_HEIGHT * number}" xml:space="preserve">{escape(line)}</text>'
        for number, line in enumerate(lines)
    )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="{box}">',
            '<rect width="100%" height="100%" rx="6" fill="#161b22"/>',
            '<g font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="12" fill="#e6edf3">',
            *texts,
            "</g></svg>",
        ]
    )


if __name__ == "__main__":
    print(picture(sys.stdin.read()))

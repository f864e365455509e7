"""Draws the transport suite's table as bars.

make bench ARGS=transport | python -m benchmarks.chart > docs/transport.svg
"""

import re
import sys

ROW = re.compile(
    r"\| (?P<workload>[^|:]+): (?P<name>[^|]+) \| [^|]+records/s[^|]+\| "
    r"(?:(?P<ratio>[\d.]+)\N{MULTIPLICATION SIGN} Redis)?"
)
COLOURS = {"shardwire": "#1f6feb", "shardwire, gRPC only": "#9cc2fa"}
PEER_COLOUR = "#afb8c1"
# It reads in the client's own process, and so is no way to move records.
LEFT_OUT = "local bagz.Reader"
WIDTH, LABEL_WIDTH, BAR_WIDTH, LINE = 640, 170, 410, 20  # pixels


def chart(report: str) -> str:
    groups: dict[str, dict[str, float]] = {}
    for row in ROW.finditer(report):
        if row["name"] != LEFT_OUT:
            groups.setdefault(row["workload"], {})[row["name"]] = float(row["ratio"] or 1)
    if not groups:
        raise SystemExit("There is no table of the transport suite on standard input.")
    scale = BAR_WIDTH / max(max(bars.values()) for bars in groups.values())
    y = LINE
    shapes = [f'<text x="10" y="{y}">Records a second, as a multiple of pipelined Redis</text>']
    for workload, bars in groups.items():
        y += LINE * 3 // 2
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{workload}</text>')
        for name, ratio in bars.items():
            y += LINE
            length, colour = round(ratio * scale), COLOURS.get(name, PEER_COLOUR)
            shapes.append(
                f'<text x="{LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{name}</text>'
                f'<rect x="{LABEL_WIDTH}" y="{y - 12}" width="{length}" height="15" '
                f'fill="{colour}"/>'
                f'<text x="{LABEL_WIDTH + length + 6}" y="{y}">{ratio:.2f}</text>'
            )
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + LINE}" '
            'font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>",
        ]
    )


if __name__ == "__main__":
    print(chart(sys.stdin.read()))

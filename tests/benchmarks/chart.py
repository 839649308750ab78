"""The README's chart: prefill and decode by weight format, beside the peers."""

from xml.sax.saxutils import escape

from tests.benchmarks.report import Report, Result, figure

FORMATS = "BF16", "Q8_0", "Q4_K_M", "Q4_0"
PANELS = {"prefill": "Prefill of 512 tokens", "decode": "Decode, one stream"}
# Each has a contrast of 3:1 or more on white and on a dark page.
INK, COLORS = "#768390", ("#1f8a9e", "#8b949e", "#c2762b", "#9a6fd0")
WIDTH, LABELS, PANEL, LONGEST_BAR, BAR, TOP = 720, 70, 325, 260, 13, 32


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def bar(x: float, y: float, length: float, color: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="{BAR - 2}" rx="2" fill="{color}"/>'


def rates(result: Result) -> dict[str, float]:
    return {name: result.tokens / seconds for name, seconds in ({"Mekong": result.value} | result.peers).items()}


def draw(report: Report) -> str:
    found = {result.name: rates(result) for result in report.results if result.table == "Formats" and result.value}
    panels = {title: [found.get(f"{name}, {kind}", {}) for name in FORMATS] for kind, title in PANELS.items()}
    engines = list(dict.fromkeys(name for groups in panels.values() for group in groups for name in group))
    pitch = BAR * (len(engines) + 1)
    legend = TOP + pitch * len(FORMATS)

    shapes = [text(0, TOP + pitch * (i + 0.5) - 4, name) for i, name in enumerate(FORMATS)]
    for column, (title, groups) in enumerate(panels.items()):
        left, most = LABELS + PANEL * column, max((rate for group in groups for rate in group.values()), default=1)
        shapes.append(text(left, 18, f"{title}, tokens/s", 'font-weight="600"'))
        for i, group in enumerate(groups):
            for name, rate in group.items():
                place, length = engines.index(name), LONGEST_BAR * rate / most
                y = TOP + pitch * i + BAR * place
                shapes.append(bar(left, y, length, COLORS[place % len(COLORS)]))
                shapes.append(text(left + length + 5, y + 10, figure(rate), 'font-size="11"'))
    for place, name in enumerate(engines):
        x = LABELS + 110 * place
        shapes += [bar(x, legend, BAR - 2, COLORS[place % len(COLORS)]), text(x + 16, legend + 10, name)]

    style = f'font-family="system-ui, sans-serif" font-size="13" fill="{INK}"'
    size = f'width="{WIDTH}" height="{legend + 20}" viewBox="0 0 {WIDTH} {legend + 20}"'
    title = f"<title>Tokens a second at Qwen3.5-0.8B's shape, on {escape(report.host)}</title>"
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', title, *shapes, "</svg>\n"])

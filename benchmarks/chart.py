"""The streaming rates as an SVG bar chart."""

from html import escape

_ROW, _LABELS, _BARS = 26, 320, 380


def bar_chart(rows):
    rates = {row.work.replace("`", ""): row.rate for row in rows if row.rate}
    width, height = _LABELS + _BARS + 90, _ROW * len(rates) + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">Updates a second to one client.'
        " Blue is acp-host, with each update on disk before it is sent.</text>",
    ]
    for index, (work, rate) in enumerate(sorted(rates.items(), key=lambda item: -item[1])):
        y, length = 40 + index * _ROW, _BARS * rate / max(rates.values())
        rival = "storing nothing" in work or work.startswith("pydantic-acp")
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 14}" text-anchor="end">{escape(work)}</text>',
            f'<rect x="{_LABELS}" y="{y}" width="{length:.1f}" height="18"'
            f' fill="{"#999" if rival else "#2563eb"}"/>',
            f'<text x="{_LABELS + length + 6:.1f}" y="{y + 14}">{rate:,.0f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])

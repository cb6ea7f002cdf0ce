"""A view as HTML. It takes its text colour from the page, and so suits light and dark themes."""

import re
from html import escape

from planner.report.view import Bullets, Listing, Meter, View
from planner.report.wording import printable

# The commands and flags that our sentences quote. Other backticks are the user's own.
_COMMAND = re.compile(r"`((?:shardplan |--)[^`]+)`")
# The doubled class outranks the rules that notebooks set for their own tables.
_STYLE = """
& { line-height: 1.45; max-width: 64em; overflow-wrap: anywhere;
  --paper: var(--jp-layout-color0, var(--vscode-editor-background, Canvas)); }
& h3 { font-size: 1.2em; font-weight: 600; margin: 0 0 .4em; }
& h4 { font-size: 1em; font-weight: 600; margin: 1.1em 0 .3em; }
& p, & ul { margin: .15em 0; padding: 0; text-align: left; }
& ul { padding-left: 1.4em; }
& .alarming { border-left: 4px solid #e69f00; background: #e902; padding: .3em 1.8em; }
& .scroll { overflow-x: auto; }
& table { border-collapse: collapse; table-layout: auto; margin: 0; }
& table, & th, & td { color: inherit; font-size: 1em; }
& th, & td { padding: .15em .6em; text-align: left; white-space: nowrap; max-width: none; }
& th { border-bottom: 1px solid #888; font-weight: 600; }
& td:first-child:not(.right) { white-space: normal; overflow-wrap: break-word;
  min-width: 6em; max-width: min(24em, 45vw); }
& tr > :first-child { position: sticky; left: 0; z-index: 1;
  background: linear-gradient(var(--tint), var(--tint)), var(--paper); }
& .right { text-align: right; font-variant-numeric: tabular-nums; }
& tr, & tbody tr:nth-child(n) { --tint: #0000; background: var(--tint); }
& tbody tr:nth-child(odd) { --tint: #8882; }
& .meter { width: 14em; height: .8em; background: #8884; }
& .meter div { height: 100%; background: #3b8fc7; }
& .meter .over { background: #d55e00; }
& .footnote { opacity: .75; }
""".replace("&", ".shardplan.shardplan")


def as_html(view: View, more: str = "") -> str:
    """Renders a view as HTML, followed by the markup `more`."""
    facts = [f"<p><b>{escaped(label)}:</b> {_prose(text)}</p>" for label, text in view.facts]
    parts = [part_as_html(part) for part in view.filled_parts()]
    return styled("\n".join([f"<h3>{escaped(view.title)}</h3>", *facts, *parts, more]))


def part_as_html(part: Bullets | Listing) -> str:
    body = _bullets(part) if isinstance(part, Bullets) else _listing(part)
    return f"<h4>{escaped(part.heading)}</h4>\n{body}"


def styled(markup: str) -> str:
    # The other classes keep MathJax 2 and 3 from typesetting a name with dollar signs.
    classes = "shardplan tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}">\n<style>{_STYLE}</style>\n{markup}\n</div>'


def escaped(text: str) -> str:
    return escape(printable(text))


def _prose(text: str) -> str:
    return _COMMAND.sub(r"<code>\1</code>", escaped(text))


def _bullets(part: Bullets) -> str:
    items = "".join(f"<li>{_prose(item)}</li>" for item in part.items)
    return f'<ul class="alarming">{items}</ul>' if part.alarming else f"<ul>{items}</ul>"


def _listing(part: Listing) -> str:
    classes = [' class="right"' if align == ">" else "" for align in part.aligns]
    header, *rows = [
        "".join(f"<{tag}{c}>{_cell(cell)}</{tag}>" for cell, c in zip(row, classes, strict=True))
        for tag, row in [("th", part.header), *(("td", row) for row in part.rows)]
    ]
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    table = f"<table><thead><tr>{header}</tr></thead>\n<tbody>{body}</tbody></table>"
    footnote = f'<p class="footnote">{escaped(part.footnote)}</p>' if part.footnote else ""
    return f'<div class="scroll">{table}</div>{footnote}'


def _cell(cell: str | Meter) -> str:
    if isinstance(cell, str):
        return escaped(cell)
    over = ' class="over"' if cell.share > 1 else ""
    return f'<div class="meter"><div{over} style="width:{min(1, cell.share):.1%}"></div></div>'

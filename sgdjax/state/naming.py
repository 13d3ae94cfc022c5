"""Names the scalar elements of the parameters, and formats tables of them."""

import html
from collections.abc import Sequence

import jax
import numpy as np

from sgdjax.base.pytrees import PyTree

MAX_TABLE_ROWS = 60
Labels = tuple[tuple[int, tuple[str, ...]], ...]  # the index of a leaf, and a name for each entry of its first axis


def list_parameter_names(params: PyTree, columns: Sequence[str] | None, labels: Labels = ()) -> list[str]:
    """Returns one name per element, in leaf order.

    `columns` holds the column names of a linear model's X. It is empty if they are unnamed, and None for other models.
    """
    labels_by_leaf = {0: columns} if columns else dict(labels)
    names = []
    for leaf_index, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        leaf_name = jax.tree_util.keystr(path, simple=True, separator=".")
        leaf_name = f"params{jax.tree_util.keystr(path)}" if not leaf_name[:1].isalpha() else leaf_name
        leaf_name = leaf_name if columns is None else ("w", "intercept")[leaf_index]
        qualifier = f"{leaf_name}." if len(labels_by_leaf) > 1 else ""
        for index in np.ndindex(leaf.shape):
            is_labelled = leaf_index in labels_by_leaf
            prefix = qualifier + labels_by_leaf[leaf_index][index[0]] if is_labelled else leaf_name
            subscript = index[1:] if is_labelled else index
            names.append(prefix + (str(list(subscript)) if subscript else ""))
    return names


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Returns indented lines with aligned columns. The first column is left-aligned, and the others right-aligned."""
    visible_rows = [header, *rows[:MAX_TABLE_ROWS]] if header else rows[:MAX_TABLE_ROWS]
    cells = [list(map(_format_cell, row)) for row in visible_rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells]
    if len(rows) > MAX_TABLE_ROWS:
        lines.append(f"  and {len(rows) - MAX_TABLE_ROWS:,} more")
    return lines


def format_html_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]], footer: list[str]) -> str:
    """Every text is escaped. The class names tell a notebook's MathJax to leave dollar signs alone."""

    def format_element(tag: str, cell: object) -> str:
        return f"<{tag}>{html.escape(_format_cell(cell))}</{tag}>"

    lines = ["".join(format_element("th", cell) for cell in header)]
    lines += ["".join(format_element("td", cell) for cell in row) for row in rows[:MAX_TABLE_ROWS]]
    if len(rows) > MAX_TABLE_ROWS:
        footer = [f"and {len(rows) - MAX_TABLE_ROWS:,} more", *footer]
    body = format_element("caption", title) + "".join(f"<tr>{line}</tr>" for line in lines)
    paragraphs = "".join(format_element("p", text) for text in footer)
    return f'<div class="tex2jax_ignore mathjax_ignore"><table>{body}</table>{paragraphs}</div>'


def _format_cell(cell: object) -> str:
    return cell if isinstance(cell, str) else f"{cell:.6g}"

"""Columns of plain text."""

from collections.abc import Collection, Sequence


def printable(value: object) -> str:
    """A name from a file or a server must not be able to send escape codes to the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(value))


def table(rows: Sequence[Sequence[object]], right: Collection[int] = ()) -> str:
    """`right` holds the columns that are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]

    def pad(column: int, cell: str) -> str:
        return cell.rjust(widths[column]) if column in right else cell.ljust(widths[column])

    return "\n".join("  ".join(pad(*cell) for cell in enumerate(row)).rstrip() for row in cells)

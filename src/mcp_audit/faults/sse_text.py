"""Edits to the bytes of one SSE block. Other lines, their order and their line endings are preserved, which rendering
a parsed `Frame` would not do."""

from codecs import BOM_UTF8


def replace_field(block: bytes, name: bytes, values: list[bytes]) -> bytes:
    """Give the existing lines of the field `name` these `values`, adding or removing lines as needed."""
    bom = BOM_UTF8 if block.startswith(BOM_UTF8) else b""
    lines = block.removeprefix(bom).splitlines(keepends=True)
    indexes = [index for index, line in enumerate(lines) if line.rstrip(b"\r\n").partition(b":")[0] == name]
    for position, index in enumerate(indexes):
        line = lines[index]
        ending = line[len(line.rstrip(b"\r\n")) :]
        has_space = line.startswith(name + b": ")
        lines[index] = b"".join(
            name + (b": " if has_space or value.startswith(b" ") else b":") + value + ending
            for value in values[position : None if index == indexes[-1] else position + 1]
        )
    return bom + b"".join(lines)


def replace_line_endings(block: bytes, ending: bytes) -> bytes:
    return b"".join(line + ending for line in block.splitlines())


def prepend_lines(block: bytes, lines: bytes) -> bytes:
    """A BOM stays first: anywhere else it would become part of a field's name."""
    bom = BOM_UTF8 if block.startswith(BOM_UTF8) else b""
    return bom + lines + block.removeprefix(bom)

"""Tool results that resemble those of real tools."""

import base64
import random
from functools import cache
from pathlib import Path

import orjson


def build_code_result(size_bytes: int) -> dict:
    """Return source code from Python's standard library, which often contains `token`, `key` and `=`."""
    files = sorted(Path(random.__file__).parent.glob("*.py"), reverse=True)
    return {"content": [{"type": "text", "text": "".join(file.read_text("utf-8") for file in files)[:size_bytes]}]}


def build_rows_result(size_bytes: int) -> dict:
    """Return a query result, both as values and as text."""
    table = [
        {
            "id": index,
            "name": f"Customer {index}",
            "city": "Köln",
            "url": f"https://example.com/c?id={index}",
            "score": index / 8,
        }
        for index in range(size_bytes // 220)
    ]
    return {"content": [{"type": "text", "text": orjson.dumps(table).decode()}], "_meta": {"rows": table}}


def build_image_result(size_bytes: int) -> dict:
    data = base64.b64encode(random.Random(0).randbytes(size_bytes * 3 // 4)).decode()
    return {"content": [{"type": "image", "mimeType": "image/png", "data": data}, {"type": "text", "text": "A chart."}]}


def build_page_result(size_bytes: int) -> dict:
    """Return HTML with links, forms and text in two scripts. The masking was not tuned to it."""
    rows = (
        f'<li class="hit"><a href="/wiki/{index}?ref=search&amp;page={index % 9}">Глава {index}</a>'
        f'<p>第{index}章: release notes, page {index}.</p><input type="text" name="q{index}" value=""></li>\n'
        for index in range(size_bytes // 190)
    )
    return {"content": [{"type": "text", "text": "".join(rows)}]}


PAYLOAD_BUILDERS = {
    "code": build_code_result,
    "rows": build_rows_result,
    "image": build_image_result,
    "page": build_page_result,
}


@cache
def build_payload(kind: str, size_bytes: int) -> dict:
    return PAYLOAD_BUILDERS[kind](size_bytes)

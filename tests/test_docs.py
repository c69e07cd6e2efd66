"""The Python in the README and the docs runs, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from optional import import_optional

ROOT = Path(__file__).parent.parent
PAGES = {
    path: path.read_text("utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {
    path.name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for path, text in PAGES.items()
}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples(page):
    code = "\n".join(EXAMPLES[page])
    assert "assert" in code
    if library := {"flax.md": "flax.nnx", "netket.md": "netket"}.get(page):
        import_optional(library)
    exec(compile(code, page, "exec"), {"__name__": __name__})


def test_links():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", text):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"

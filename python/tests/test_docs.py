"""The manual's examples run, its signatures are the package's, and its links resolve.

A Python block that starts with `import` is a whole example, and one that starts with `def` is a signature.
"""

import inspect
import logging
import os
import re
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ferroflash
from reference import leave_process_group

ROOT = Path(__file__).resolve().parents[2]
if not (ROOT / "docs" / "python.md").is_file():
    pytest.skip("the manual is not beside the tests", allow_module_level=True)

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CHOICE_OF_DEVICE = 'device = "cuda" if torch.cuda.is_available() else "cpu"'
RANKS = 2


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(start):
    """By page and line. Each is padded, so that a traceback has the page's line numbers."""
    found = {}
    for page in PAGES:
        text = read(page)
        for fence in FENCE.finditer(text):
            if fence[1] == "python" and fence[2].startswith(start):
                line = text.count("\n", 0, fence.start(2))
                found[f"{page.name}:{line + 1}"] = page, "\n" * line + fence[2]
    return found


EXAMPLES, SIGNATURES = blocks("import "), blocks("def ")
DISTRIBUTED = [name for name, (_, code) in EXAMPLES.items() if "init_process_group" in code]


def run(name, device):
    page, code = EXAMPLES[name]
    assert CHOICE_OF_DEVICE in code
    exec(compile(code.replace(CHOICE_OF_DEVICE, f"device = {device!r}"), page, "exec"), {})


@pytest.fixture
def log():
    """Undoes an example's setting of the level."""
    log = logging.getLogger("ferroflash")
    level = log.level
    yield log
    log.setLevel(level)


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name not in DISTRIBUTED])
def test_an_example_runs(device, name, log):
    if "transformers" in EXAMPLES[name][1]:
        pytest.importorskip("transformers")
    run(name, device)


def test_the_log_is_as_shown(log, caplog):
    page = ROOT / "docs" / "troubleshooting.md"
    run(next(name for name, (own, code) in EXAMPLES.items() if own == page and "logging" in code), "cpu")
    lines = [f"{record.levelname}:{record.name}:{record.getMessage()}" for record in caplog.records]
    assert lines
    assert "\n".join(lines) in read(page)


def process(rank, name, store):
    """Stands in for torchrun, without a port to meet at."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    meeting = {"init_method": f"file://{store}", "timeout": timedelta(seconds=120), "world_size": RANKS, "rank": rank}
    with (
        mock.patch.object(dist, "init_process_group", partial(dist.init_process_group, **meeting)),
        mock.patch.object(dist, "destroy_process_group"),
    ):
        run(name, "cpu")
    leave_process_group()


@pytest.mark.parametrize("name", DISTRIBUTED)
def test_an_example_runs_on_several_ranks(name, tmp_path):
    torch.multiprocessing.spawn(process, (name, tmp_path / "store"), RANKS)


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_signature_is_the_packages(name):
    defined = {}
    exec(SIGNATURES[name][1], {}, defined)
    for function, shown in defined.items():
        assert parameters(shown) == parameters(getattr(ferroflash, function))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", FENCE.sub("", read(page)), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{slug}-{index}" if index else slug for slug, count in counts.items() for index in range(count)}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or target.suffix != ".md" or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", read(page)))
    assert [link for link in links if "://" not in link and not resolves(page, link)] == []

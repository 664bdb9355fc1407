"""The shape that docs/internals.md describes. `make lint` checks the layers."""

import ast
import graphlib
import multiprocessing
import re
import sys
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import grimp
import pytest
from langchain.agents import create_agent

from governor import Governor
from governor.engine import stop_requests
from governor.health import monitor
from governor.telemetry import batch_queue
from governor.testing import ScriptedModel, call
from tests.support.paths import ROOT

PACKAGES = [ROOT / "governor", *(ROOT / "adapters").glob("governor_*")]
SOURCES = [path for package in PACKAGES for path in package.rglob("*.py")]
INTERFACE = {
    "governor.adapter",
    "governor.contracts",
    "governor.errors",
    "governor.operations.tools",
    "governor.planning.host",
    "governor.records",
    "governor.util.hashing",
    "governor.util.serialization",
    "governor.util.typed_json",
}


@pytest.fixture(scope="module")
def imports():
    """By module, all that it imports: also inside functions, and for type checking."""
    graph = grimp.build_graph(*(package.name for package in PACKAGES), cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def nodes_in(paths, kind):
    trees = ((path, ast.parse(path.read_text(encoding="utf-8"))) for path in paths)
    return [(path, node) for path, tree in trees for node in ast.walk(tree) if isinstance(node, kind)]


def test_there_is_no_import_cycle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(SOURCES)


def test_an_adapter_imports_only_the_interface(imports):
    adapters = [module for module in imports if module.startswith("governor_") and ".demo" not in module]
    used = {each for module in adapters for each in imports[module] if not each.startswith("governor_")}
    assert used == INTERFACE


def test_three_core_modules_name_an_adapter():
    core = (ROOT / "governor").rglob("*.py")
    naming = {
        path.relative_to(ROOT).as_posix() for path in core if "governor_langchain" in path.read_text("utf-8")
    }
    assert naming == {"governor/adapter/registry.py", "governor/cli/demo.py", "governor/testing.py"}


def test_private_framework_modules_are_imported_only_in_compat():
    private = re.compile(r"^lang\w+\..*\b_")
    importing = {
        path.parent.name
        for path, node in nodes_in(SOURCES, ast.ImportFrom)
        if any(private.match(f"{node.module}.{alias.name}") for alias in node.names)
    }
    assert importing == {"compat"}


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in nodes_in(SOURCES, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_attempt_itself_assigns_its_attributes():
    live = [path for path in SOURCES if "audit" not in path.parts]
    assigning = {
        path.name
        for path, node in nodes_in(live, ast.Attribute)
        if isinstance(node.ctx, ast.Store) and re.search(r"(^|\.|_)attempt$", ast.unparse(node.value))
    }
    assert assigning == set()


def trace_a_turn():
    """The files that the second turn of an agent runs on the caller's threads, and the threads that it started."""

    def search(query: str) -> list[str]:
        """Search."""
        return [query]

    def note(frame, event, arg):
        if event == "call" and not threading.current_thread().name.startswith("governor"):
            seen.add(frame.f_code.co_filename)

    # Each of these adds a read of the store to some turns, depending on the time that has passed.
    monitor.CACHE_SECONDS = stop_requests.POLL_SECONDS = batch_queue.IDLE_ROUNDS = 3600
    protocol = {
        "budget": {"max_tokens": 100_000},
        "tools": {"search": {"constraints": {"max_calls_per_task": 5}}},
    }
    before, seen = set(threading.enumerate()), set()
    with Governor(protocol) as gov:
        model = ScriptedModel([call("search", query="a"), "Done."], model="gpt-4o", repeat=True)
        agent = gov.wrap(create_agent(model, [search]))
        agent.invoke({"messages": [("user", "Go.")]})
        threading.setprofile(note)
        sys.setprofile(note)
        try:
            agent.invoke({"messages": [("user", "Go.")]})
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        return seen, {thread.name for thread in set(threading.enumerate()) - before}


def test_a_turn_passes_through_at_most_40_modules_and_other_threads_are_named():
    # In a new process, since other tests leave global hooks installed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seen, started = process.submit(trace_a_turn).result()
    modules = {Path(name) for name in seen} & set(SOURCES)
    assert ROOT / "governor/engine/pipeline.py" in modules
    assert len(modules) <= 40, sorted(modules)
    assert started and all(name.startswith("governor") for name in started)

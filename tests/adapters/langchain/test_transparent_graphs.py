"""Where no rule fires, a wrapped graph cannot be told from the bare one."""

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from tests.adapters.langchain.graphs import GRAPHS
from tests.adapters.langchain.parts import GENEROUS, THREAD, comparable, governor, only_run

MODES = ["values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools"]

every_graph = pytest.mark.parametrize("kind", GRAPHS.values(), ids=GRAPHS)


def assert_transparent(kind, watch, protocols=(GENEROUS,)):
    """`watch(graph, input)` gives a list of what the caller sees."""

    def seen(wrap):
        graph = wrap(kind.build(checkpointer=InMemorySaver()))
        turns = [comparable(watch(graph, each)) for each in kind.inputs]
        return {
            "turns": [sorted(turn, key=repr) for turn in turns] if kind.parallel else turns,
            "history": comparable(list(graph.get_state_history(THREAD))),
        }

    expected = seen(lambda graph: graph)
    for gov in map(governor, protocols):
        assert seen(gov.wrap) == expected
        report = only_run(gov)
        assert report.status == "completed"
        assert report.steps


@every_graph
def test_results_interrupts_and_checkpoints(kind, drive):
    def watch(graph, input):
        return [drive.invoke(graph, input, THREAD), graph.get_state(THREAD, subgraphs=True)]

    assert_transparent(kind, watch, [None, GENEROUS])


@every_graph
@pytest.mark.parametrize(
    ("options", "protocol"),
    [({"subgraphs": True}, GENEROUS), ({"version": "v2"}, None)],
    ids=["subgraphs", "v2"],
)
def test_every_stream_mode(kind, drive, options, protocol):
    def watch(graph, input):
        return drive.stream(graph, input, THREAD, stream_mode=MODES, **options)

    assert_transparent(kind, watch, [protocol])


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("options", [{}, {"subgraphs": True, "version": "v2"}], ids=["plain", "both"])
def test_each_stream_mode_alone(drive, mode, options):
    def watch(graph, input):
        return drive.stream(graph, input, THREAD, stream_mode=mode, **options)

    assert_transparent(GRAPHS["agent"], watch)


# A bare chain melts into the node that it is; a wrapped one has events of its own.
@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "chain_as_node"])
@pytest.mark.parametrize("drive", ["async"], indirect=True)
def test_events(name, drive):
    async def events(graph, input):
        found = [comparable(event) async for event in graph.astream_events(input, THREAD)]
        return sorted(found, key=repr)  # Nested runs report side by side.

    assert_transparent(GRAPHS[name], lambda graph, input: drive.run(events(graph, input)))


@every_graph
def test_drawing_and_schemas(kind):
    def described(graph):
        return (
            graph.get_graph().draw_mermaid(),
            graph.get_graph(xray=True).draw_mermaid(),
            [name for name, _ in graph.get_subgraphs(recurse=True)],
            graph.get_input_jsonschema(),
            graph.get_output_jsonschema(),
            graph.get_name(),
            list(graph.channels),
        )

    bare = kind.build()
    wrapped = governor(GENEROUS).wrap(bare)
    assert isinstance(wrapped, type(bare))
    assert described(wrapped) == described(bare)


@every_graph
def test_the_original_stays_ungoverned(kind):
    gov, bare = governor(), kind.build(checkpointer=InMemorySaver())
    gov.wrap(bare)
    for each in kind.inputs:
        bare.invoke(each, THREAD)
    assert gov.runs() == []

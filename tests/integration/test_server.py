"""A wrapped graph, served by `langgraph dev` on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from langchain_core.messages import convert_to_messages
from langgraph_sdk import get_sync_client

from governor import Governor
from tests.adapters.langchain.parts import assert_valid, comparable
from tests.integration.needs import need

OFFLINE = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
}


class Server:
    def __init__(self, url, store):
        self.client, self._store = get_sync_client(url=url, api_key=None), store

    def thread(self):
        return self.client.threads.create()["thread_id"]

    def say(self, thread, graph, text, **options):
        return self.client.runs.wait(thread, graph, input={"messages": [("user", text)]}, **options)

    def history(self, thread):
        return convert_to_messages(self.client.threads.get_state(thread)["values"]["messages"])

    def runs(self, thread):
        with closing(Governor(store=self._store)) as gov:
            return [run for run in gov.runs() if run.thread == thread]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    need("langgraph_api")
    folder, source = tmp_path_factory.mktemp("server"), Path(__file__).with_name("served.py")
    graphs = {name: f"{source}:{name}" for name in ("bare", "governed", "finishing")}
    (folder / "langgraph.json").write_text(json.dumps({"dependencies": ["."], "graphs": graphs}))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, store, log = f"http://127.0.0.1:{port}", f"sqlite:///{folder}/governor.db", folder / "log"
    command = [Path(sys.executable).with_name("langgraph"), "dev", "--no-browser", "--no-reload"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OTEL_", "LANG"))}
    env |= OFFLINE | {"GOVERNOR_STORE": store}
    with (
        log.open("w") as out,
        subprocess.Popen(command, cwd=folder, env=env, stdout=out, stderr=out) as process,
    ):
        try:
            while not answers(url):
                assert process.poll() is None, log.read_text()
                time.sleep(0.2)
            yield Server(url, store)
        finally:
            process.kill()


def answers(url):
    try:
        return httpx.get(f"{url}/ok", trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_equal_to_bare(server):
    def seen(graph):
        thread, input = server.thread(), {"messages": [{"role": "user", "content": "hi", "id": "hi"}]}
        parts = server.client.runs.stream(thread, graph, input=input, stream_mode=["values", "updates"])
        chunks = [(part.event, part.data) for part in parts]
        assert server.history(thread)[-1].text == "all done"
        return comparable([chunks, server.client.assistants.get_graph(assistant(graph))])

    def assistant(graph):
        return server.client.assistants.search(graph_id=graph)[0]["assistant_id"]

    assert seen("governed") == seen("bare")


def test_a_resume_continues_the_labelled_run(server):
    thread, config = server.thread(), {"configurable": {"governor_labels": {"tenant": "acme"}}}
    assert server.say(thread, "governed", "ask", config=config)["__interrupt__"][0]["value"] == "sure?"
    assert [run.status for run in server.runs(thread)] == ["waiting"]
    server.client.runs.wait(thread, "governed", command={"resume": "yes"})
    assert [(run.status, run.labels) for run in server.runs(thread)] == [("completed", {"tenant": "acme"})]


@pytest.mark.parametrize("graph", ["governed", "finishing"])
def test_a_budget_stops_it_and_the_thread_goes_on(server, graph):
    thread = server.thread()
    result = server.say(thread, graph, "for ever", raise_error=False)
    if graph == "finishing":
        assert "max_calls" in result["messages"][-1]["content"]
    else:
        assert result["__error__"]["error"] == "RunStopped"  # The server keeps the message to itself.
    assert [message.type for message in server.history(thread)].count("tool") == 3
    server.say(thread, graph, "hi")
    assert_valid(history := server.history(thread))
    assert history[-1].text == "all done"
    assert [run.status for run in server.runs(thread)] == ["completed", "stopped"]

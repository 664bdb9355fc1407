import json
import re
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest

from governor.stores import open_store
from governor.viewer.address import link
from governor.viewer.server import listen
from tests.conformance.stores import samples
from tests.core.viewer import datasets, runs


def ask(origin, path, method="GET", **headers):
    with closing(HTTPConnection(origin.removeprefix("http://"))) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


@pytest.fixture
def origin(store, serve):
    runs.agent(store, id="first")
    return serve(store)


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 200), ("127.0.0.1", 200), ("example.org", 400), ("127.0.0.1.example.org", 400)],
)
def test_only_local_host_names_are_answered(origin, host, status):
    response = ask(origin, "/", Host=host)
    assert (response.status, "first" in response.text) == (status, status == 200)


def test_it_only_reads_and_allows_only_its_own_scripts(origin):
    for path in ("/", "/run?id=first", "/data/run?id=first", "/static/run.js"):
        assert ask(origin, path, "POST").status == 405
        policy = ask(origin, path).headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none'; script-src 'self';")
        assert "unsafe" not in policy


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/run?id=gone", "There is no run or span"),
        ("/data/run?id=gone", "may have expired"),
        ("/data/step?id=first&step=ad", "The nearest: add#3"),
        ("/elsewhere", "no such page"),
        ("/static/../server.py", "no such page"),
    ],
)
def test_a_missing_page_run_or_step_is_named(origin, path, message):
    response = ask(origin, path)
    assert response.status == 404
    assert message in response.text


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/?since=yesterday", "such as 90m, 12h or 7d"),
        ("/spending?until=9999-12-31", "in the years 1970 to"),
        ("/problems?since=1h&until=2h", "ends before it begins"),
        ("/tools?label=acme", "NAME=VALUE"),
        ("/?status=done", "completed"),
        ("/?order=cheapest", "costliest"),
        ("/?latency=7:add", "latency=MS:TOOL"),
        ("/?after=1,inf,x", "start at the first page"),
        ("/spending?unit=eur", "tokens"),
    ],
)
def test_a_bad_value_in_the_address_is_named(store, serve, path, message):
    datasets.empty(store)
    response = ask(serve(store), path)
    assert (response.status, message in response.text) == (400, True)


@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_last_and_a_span_redirect_to_a_permanent_url(store_url, serve):
    report, origin = runs.agent(store_url, id="a/b"), serve(store_url)
    assert ask(origin, "/run?id=last").headers["Location"] == "/run?id=a%2Fb"
    by_span = ask(origin, f"/run?id={report.steps[1].span_id}")
    assert by_span.headers["Location"] == "/run?id=a%2Fb#step=scripted%231"
    version = json.loads(ask(origin, "/data/run?id=a%2Fb").text)["version"]
    assert ask(origin, f"/data/run?id=a%2Fb&version={version}").status == 204


def write_labelled(url, tenants):
    with closing(open_store(url)) as opened:
        opened.write([samples.run(f"r{n}", labels={"tenant": each}) for n, each in enumerate(tenants)])


@pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
def test_the_search_finds_a_name_that_many_others_start_with(store_url, serve):
    write_labelled(store_url, ["Acme", *(f"Acme {number}" for number in range(20))])
    assert ask(serve(store_url), "/?q=Acme").headers["Location"] == "/?label=tenant%3DAcme"


@pytest.mark.parametrize("name", ["tenant", "suspects", "self"])
def test_an_unknown_name_in_the_address_is_shown_as_not_applied(origin, name):
    text = ask(origin, f"/?{name}=acme&order=oldest&column=plan&page=1").text
    assert re.findall(r'href="([^"]*)"[^>]*><span>(\w+)</span> <b>acme</b> <span>\(not applied', text) == [
        ("/?order=oldest&amp;column=plan", name)
    ]
    assert text.count("not applied") == 1


def test_the_link_of_a_very_long_label_leads_to_its_run(store, serve):
    write_labelled(store, ["語" * 50_000, "other"])
    response = ask(serve(store), link("/", label="tenant=" + "語" * 50_000))
    assert re.findall(r'href="/run\?id=(\w+)"', response.text) == ["r0"]


def test_steps_that_are_stored_after_their_summary_still_arrive(store, serve):
    origin = serve(store)
    with closing(open_store(store)) as opened:
        opened.write([samples.run("r", [samples.step(1)], step_count=2)])
        version = json.loads(ask(origin, "/data/run?id=r").text)["version"]
        opened.write([samples.run("r", [samples.step(2)], step_count=2)])
    assert len(json.loads(ask(origin, f"/data/run?id=r&version={version}").text)["steps"]) == 2


@pytest.mark.slow
def test_the_command_listens_on_loopback_until_it_is_interrupted(tmp_path):
    program = "import sys; sys.modules['langchain_core'] = None; from governor.cli import main; main()"
    command = [sys.executable, "-c", program, "ui", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert "There is no store" in process.stdout.readline()
            origin = re.search(r"http://[\d.:]+", process.stdout.readline())[0]
            assert ask(origin, "/static/base.css").status == 200
            assert {each.laddr.ip for each in psutil.Process(process.pid).net_connections()} == {"127.0.0.1"}
            process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stdout.read()) == (0, "")
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())


def test_a_busy_port_is_named(cli):
    with listen(0) as taken:
        port = taken.getsockname()[1]
        result = cli("ui", "--port", port)
    assert result.code == 2
    assert f"Cannot listen on port {port}: Address already in use. Choose another with --port" in result.err


def test_a_store_that_is_named_must_exist(cli, store):
    result = cli("ui", "--port", 0, "--store", store)
    assert (result.code, "There is no store" in result.err) == (2, True)


def test_without_the_extra_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "governor.viewer.server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = cli("ui")
    assert (result.code, "extra `ui`, or with: pip install" in result.err) == (2, True)

"""The run page, served and as an export."""

import asyncio
import threading
from contextlib import closing
from itertools import combinations

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from playwright.async_api import expect

from governor import Governor
from governor.attribution.diagnosis import diagnose
from governor.records import Failure
from governor.stores import open_store
from governor.testing import ScriptedModel, call
from governor.viewer.address import link
from tests.conformance.stores import samples
from tests.core.viewer import runs
from tests.core.viewer.run_page import selected, step

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def steps(page, look):
    return set(await page.locator(f".step{look}").evaluate_all("all => all.map(each => each.dataset.step)"))


async def edges(page, look):
    ends = "all => all.map(each => `${each.dataset.from} > ${each.dataset.to}`)"
    return set(await page.locator(f".edge{look}").evaluate_all(ends))


def store_chain(store, length):
    """Each step is fed by the one before, and the seventh fails."""
    failure = Failure(code="TIMEOUT", level="ERROR", message="Too slow", step="fetch#1", action="raise")
    ids = {n: "fetch#1" if n == 7 else f"search#{n}" for n in range(1, length + 1)}
    chain = [samples.step(n, id=ids[n], upstream=(ids[n - 1],) if n > 1 else ()) for n in ids]
    chain[6] = chain[6].model_copy(update={"name": "fetch", "status": "failed", "failures": (failure,)})
    with closing(open_store(store)) as opened:
        opened.write([samples.run("long", chain, status="completed", step_count=length)])


async def test_a_click_on_the_last_step_highlights_its_upstream_and_the_suspect(page, store, address):
    report = runs.three_rows(store)
    await page.goto(address(report.id))
    await step(page, "answer#1").click()
    await selected(page, "answer#1")

    assert await steps(page, ".upstream") == {"query#1", "rates#1", "total#1", "answer#1"}
    assert await steps(page, ".suspect") == {"query#1"}
    assert await steps(page, ".path") == {"query#1", "total#1", "answer#1"}
    assert await edges(page, ".upstream") == {"query#1 > total#1", "rates#1 > total#1", "total#1 > answer#1"}
    assert await edges(page, ".path") == {"query#1 > total#1", "total#1 > answer#1"}
    await expect(step(page, "weather#1")).to_have_css("opacity", "0.45")
    await expect(step(page, "rates#1")).to_have_css("opacity", "1")
    evidence = await page.locator(".found .evidence li").all_text_contents()
    assert evidence == list(diagnose(report, "answer#1").suspects[0].evidence)
    assert "3 rows" in evidence[0]
    for shown in (report.steps[-1].input_hash, report.steps[-1].output_hash, "Sales came to 36."):
        await expect(page.locator(".panel")).to_contain_text(shown)

    await step(page, "rates#1").click()
    await selected(page, "rates#1")
    assert (await steps(page, ".upstream"), await steps(page, ".suspect")) == ({"rates#1"}, set())
    await expect(page.locator(".verdict")).to_contain_text("No suspect")


async def test_calls_are_drawn_inside_their_nodes_with_their_statuses(page, store, address):
    report = runs.agent(store)
    await page.goto(address(report.id))
    await expect(page.locator(".step")).to_have_count(len(report.steps))
    for inner in (each for each in report.steps if each.parent):
        a, b = await step(page, inner.id).bounding_box(), await step(page, inner.parent).bounding_box()
        assert b["x"] < a["x"] < a["x"] + a["width"] < b["x"] + b["width"]
        assert b["y"] < a["y"] < a["y"] + a["height"] < b["y"] + b["height"]
    assert await steps(page, ".refused") == {each.id for each in report.steps if each.status == "refused"}
    await expect(page.locator(".step.refused")).to_contain_text("TOOL_CALL_INVALID")
    await expect(step(page, "scripted#1")).to_contain_text("→ add, add")
    await expect(page.locator(".panel")).to_contain_text("tool.add$0.004")


async def test_an_edge_that_carries_no_data_is_dashed(page, store, address):
    a, b = samples.step(1), samples.step(2)
    joined = samples.step(3, upstream=(a.id, b.id), control=(b.id,))
    with closing(open_store(store)) as opened:
        opened.write([samples.run("r", [a, b, joined])])
    await page.goto(address("r"))
    await expect(page.locator(".edge")).to_have_count(2)
    assert await edges(page, ".control") == {"search#2 > search#3"}


async def test_a_wide_join_wraps_to_the_window(page, store, serve):
    report = runs.wide(store, 30)
    await page.goto(serve(store) + link("/run", id=report.id))
    await step(page, "join#1").click()
    await selected(page, "join#1")
    assert len(await steps(page, ".upstream")) == 32
    assert await page.locator(".pane").evaluate("pane => pane.scrollWidth <= pane.clientWidth")
    boxes = await page.locator(".step").evaluate_all("all => all.map(each => each.getBoundingClientRect())")
    assert 5 < len({box["top"] for box in boxes}) < 15
    for a, b in combinations(boxes, 2):
        assert abs(a["x"] - b["x"]) > min(a["width"], b["width"]) or abs(a["y"] - b["y"]) > a["height"]


async def test_a_link_opens_on_its_step_and_back_undoes_a_click(page, store, address):
    await page.goto(address(runs.agent(store).id) + "#step=scripted%233")
    await selected(page, "scripted#3")
    await expect(step(page, "scripted#3")).to_be_in_viewport()
    await step(page, "add#1").click()
    await selected(page, "add#1")
    assert page.url.endswith("#step=add%231")
    await page.go_back()
    await selected(page, "scripted#3")
    await page.evaluate("location.hash = 'step=gone'")
    await expect(page.locator(".panel")).to_contain_text("This run has no step gone.")


async def test_the_keyboard_reaches_every_step(page, store, address):
    store_chain(store, 30)
    await page.goto(address("long"))
    await expect(page.locator(".step")).to_have_count(30)
    await page.get_by_role("searchbox").focus()
    await page.keyboard.press("Tab")
    keys = {
        "Enter": "search#1",
        "ArrowDown": "search#2",
        "End": "search#30",
        "k": "search#29",
        "s": "fetch#1",
    }
    for key, step_id in keys.items():
        await page.keyboard.press(key)
        await selected(page, step_id)
        await expect(step(page, step_id)).to_be_focused()
        await expect(step(page, step_id)).to_be_in_viewport()
    await page.keyboard.type("/search#2\n")
    await selected(page, "search#2")
    await page.keyboard.press("Escape")
    await page.keyboard.press("Escape")
    await expect(page.locator(".step.selected")).to_have_count(0)


async def test_a_long_run_leads_from_its_end_to_the_suspect(page, store, serve):
    store_chain(store, 2_000)
    await page.goto(serve(store) + "/run?id=long")
    await expect(step(page, "search#1")).to_be_visible()
    await page.locator(".pane").evaluate("pane => pane.scrollTo(0, pane.scrollHeight)")
    await step(page, "search#2000").click()
    await selected(page, "search#2000")
    drawn = await steps(page, "")
    assert 5 < len(drawn) < 100
    assert await steps(page, ".upstream.path") == drawn
    assert await page.locator(".trail .chip").count() < 20
    await page.locator(".strip .suspect").click()
    await expect(page.locator('.step.suspect[data-step="fetch#1"]')).to_be_in_viewport()


async def test_an_export_too_long_forevery_diagnosis_says_so(page, store, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("governor.export.html.MAX_FULLY_DIAGNOSED_STEPS", 20)
    store_chain(store, 40)
    cli("export", "--step", "search#35", "--store", store)
    await page.goto((tmp_path / "run-long.html").as_uri())
    await selected(page, "search#35")
    assert await steps(page, ".suspect") == {"fetch#1"}
    await step(page, "search#20").click()
    await expect(page.locator(".verdict")).to_contain_text("Not diagnosed")
    assert len(await steps(page, ".upstream")) == 20


async def test_markup_is_escaped(page, store, address):
    report = runs.full_of_markup(store)
    await page.goto(address(report.id))
    assert runs.MARKUP in await page.locator(".title .mono").text_content()
    assert await page.locator("dt:text-is('tenant') + dd").text_content() == runs.MARKUP
    for place, called in enumerate(each for each in report.steps if each.kind == "tool"):
        await page.locator(".step.tool").nth(place).click()
        await page.wait_for_function(
            "id => document.querySelector('.panel h2')?.textContent === id", arg=called.id
        )
        assert await page.locator(".panel pre").all_text_contents() == [
            *filter(None, [called.output, called.input])
        ]
        assert await page.locator("#pwned, img").count() == 0
    assert "<img id=pwned" in await page.locator(".panel .failure").text_content()
    assert await page.evaluate("window.pwned") is None
    assert (await page.title()).startswith("<i id=pwned>task")


async def test_a_live_run_is_followed_without_moving_the_page(page, store, serve):
    reached, go_on = threading.Event(), threading.Event()

    @tool
    def wait() -> int:
        """Calls another tool, and then waits."""
        runs.add.invoke({"a": 1, "b": 1})
        reached.set()
        return go_on.wait(60)

    script = [*(call("add", a=n, b=1) for n in range(5)), call("wait"), call("add", a=9, b=1), "Done"]
    with closing(Governor(store=store)) as gov:
        agent = gov.wrap(create_agent(ScriptedModel(script), [runs.add, wait]))
        working = asyncio.create_task(asyncio.to_thread(agent.invoke, runs.ASK))
        try:
            await asyncio.to_thread(reached.wait, 60)
            await page.goto(serve(store) + link("/run", id=gov.report("last").id))
            await expect(page.locator(".title .status")).to_have_text("running")
            assert await steps(page, ".running") == {"wait#1"}
            await step(page, "add#4").click()
            await selected(page, "add#4")
            before = await step(page, "add#4").bounding_box()
            assert await page.locator(".pane").evaluate("pane => pane.scrollTop") > 0
        finally:
            go_on.set()
            await working
        await expect(page.locator(".title .status")).to_have_text("completed")
        await expect(page.locator(".step")).to_have_count(len(gov.report("last").steps))
    assert (await steps(page, ".selected"), await steps(page, ".running")) == ({"add#4"}, set())
    assert await step(page, "add#4").bounding_box() == before
    await expect(step(page, "add#4")).to_be_focused()


async def test_a_run_with_no_steps_says_so_in_light_and_dark(page, store, address):
    with closing(open_store(store)) as opened:
        opened.write([samples.run("new")])
    await page.goto(address("new"))
    await expect(page.get_by_text("No steps yet")).to_be_visible()
    for scheme, colour in (("light", "rgb(247, 247, 250)"), ("dark", "rgb(15, 16, 22)")):
        await page.emulate_media(color_scheme=scheme)
        await expect(page.locator("body")).to_have_css("background-color", colour)

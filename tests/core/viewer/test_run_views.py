"""The run page's timeline, conversation, labels, feedback and comparison."""

import json
from contextlib import closing
from datetime import timedelta

import pytest
from playwright.async_api import expect

from governor import Governor
from governor.stores import open_store
from governor.testing import call
from governor.viewer.address import link
from tests.conformance.stores import samples
from tests.core.viewer import runs
from tests.core.viewer.run_page import selected, step
from tests.support.redis import RedisServer
from tests.support.store_fixtures import require

pytestmark = pytest.mark.asyncio(loop_scope="session")

VIEWS = {"graph": ".step", "timeline": ".span", "conversation": ".message"}


def adding(store, b, *, ok=None, note=None, task="sums", **run):
    """`add` counts as a write, so a run with another `b` differs."""
    report = runs.agent(store, {"task": task}, script=[call("add", a=1, b=b), "Done"], **run)
    if ok is not None:
        with Governor(store=store) as gov:
            gov.feedback(report.id, ok=ok, note=note)
    return report


def timed(number, start, seconds=1, **fields):
    began = samples.START + timedelta(seconds=start)
    ended = began + timedelta(seconds=seconds)
    return samples.step(number, started_at=began, ended_at=ended, duration_ms=seconds * 1000, **fields)


def store_run(store, run_id, steps):
    with closing(open_store(store)) as opened:
        opened.write([samples.run(run_id, steps, status="completed", step_count=len(steps))])


def store_long_run(store, run_id, length, odd=None):
    """Calls of a tool that writes, one after another. The call `odd` has another argument."""
    arguments = {n: json.dumps({"page": "odd" if n == odd else n}) for n in range(1, length + 1)}
    steps = [
        timed(n, n, input=text, input_hash=text, read_only=False, upstream=(f"search#{n - 1}",) * (n > 1))
        for n, text in arguments.items()
    ]
    store_run(store, run_id, steps)


def tab(page, name):
    return page.get_by_role("navigation", name="Views").get_by_role("link", name=name)


async def test_bars_show_when_steps_ran_under_the_step_around_them(page, store, address):
    inside = [timed(2, 1, 1, parent="outer#1"), timed(3, 2, 3, parent="outer#1")]
    store_run(store, "r", [*inside, timed(4, 5, 5)])  # `outer#1` has not been recorded.
    await page.goto(address("r") + "#view=timeline")
    await expect(page.locator(".span b")).to_have_text(["outer#1", "search#2", "search#3", "search#4"])
    await expect(page.locator(".axis span")).to_have_text(["0 s", "2.5 s", "5 s", "7.5 s", "10 s"])
    track = await page.locator(".track").first.bounding_box()
    bars = [await bar.bounding_box() for bar in await page.locator(".span i").all()]
    tenths = [[round(10 * x / track["width"]) for x in (bar["x"] - track["x"], bar["width"])] for bar in bars]
    assert tenths == [[1, 4], [1, 1], [2, 3], [5, 5]]


async def test_the_view_and_the_step_are_in_the_address_and_follow_the_keyboard(page, store, address):
    await page.goto(address(runs.agent(store).id))
    await step(page, "scripted#2").click()
    for key, view in ("2", "timeline"), ("3", "conversation"):
        await page.keyboard.press(key)
        await expect(page.locator(f"{VIEWS[view]}.selected")).to_contain_text("scripted#2")
        await expect(step(page, "scripted#2")).to_be_focused()
        assert page.url.endswith(f"#view={view}&step=scripted%232")
    await page.keyboard.press("ArrowDown")
    await selected(page, "add#3")
    await page.reload()
    await expect(page.locator(".message.selected")).to_contain_text('{"a":3,"b":2}')
    await expect(page.locator(".message header b").first).to_have_text("User")
    await expect(page.locator(".message .fault")).to_contain_text("TOOL_CALL_INVALID")
    await page.keyboard.type("/done\n")
    await selected(page, "scripted#3")
    await page.go_back()
    await expect(tab(page, "Timeline")).to_have_attribute("aria-current", "page")


async def test_the_conversation_says_what_it_lacks(page, store, address):
    unrecorded = runs.agent(store, {"telemetry": {"capture": "none"}})
    await page.goto(address(unrecorded.id) + "#view=conversation")
    await expect(page.locator(".omitted")).to_contain_text("only a hash and a size, as with capture: none")
    await expect(page.locator(".from-ai").first).to_contain_text("Not recorded")


async def test_views_with_nothing_to_show_say_so(page, store, serve):
    origin = serve(store)
    store_run(store, "empty", [])
    for view in (*VIEWS, "comparison"):
        await page.goto(f"{origin}/run?id=empty#view={view}")
        await expect(tab(page, view)).to_have_attribute("aria-current", "page")
        await expect(page.get_by_text("No steps yet")).to_be_visible()
    await page.goto(origin + link("/run", id=runs.wide(store, 2).id) + "#view=conversation")
    await expect(page.get_by_text("No conversation")).to_be_visible()
    await tab(page, "Comparison").click()
    await expect(page.locator(".compared")).to_contain_text("No other completed run")
    await page.get_by_label("The id of another run").fill("empty")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_have_text("The run empty has no steps to compare.")


async def test_a_label_leads_to_the_runs_that_have_it(page, store, serve):
    labels = {"a=b": "c&d=e #1"}
    report, other = adding(store, 1, **labels), adding(store, 1, tenant="acme")
    await page.goto(serve(store) + link("/run", id=report.id))
    await page.locator(".tags a").click()
    await expect(page.locator(f'main.lists a[href*="{report.id}"]').first).to_be_visible()
    await expect(page.locator(f'a[href*="{other.id}"]')).to_have_count(0)


async def test_feedback_is_shown_and_an_export_without_content_drops_its_note(page, store, cli, tmp_path):
    report = adding(store, 1, ok=False, note="Off by one", tenant="acme")
    cli("export", report.id, "-o", "run.html", "--store", store)
    await page.goto((tmp_path / "run.html").as_uri())
    await expect(page.locator(".title")).to_contain_text("marked wrong")
    await expect(page.locator(".feedback")).to_have_text("Off by one")
    await expect(page.locator(".tags span.chip")).to_have_text("tenant acme")
    await expect(tab(page, "Comparison")).to_have_count(0)
    bare = cli("export", report.id, "-o", "-", "--no-content", "--store", store).out
    assert "Marked wrong" in bare and "Off by one" not in bare and "Go on" not in bare


async def test_a_good_run_is_offered_and_compared_as_why_does(page, store, serve):
    good, unmarked = adding(store, 2, ok=True), adding(store, 2)
    adding(store, 2, task="another"), adding(store, 4, ok=False)
    bad = adding(store, 3)
    await page.goto(serve(store) + link("/run", id=bad.id) + "#view=comparison")
    await expect(page.locator(".offer b")).to_have_text([good.id, unmarked.id])
    await expect(page.locator(".offer").first).to_contain_text("same inputmarked rightGo on")
    await page.locator(".offer").first.press("Enter")
    await expect(page.locator(".pair.differs.suspect")).to_contain_text("Other arguments: b")
    await expect(page.locator(".pair code:not(.muted)")).to_have_text(['{"a":1,"b":3}', '{"a":1,"b":2}'])
    with Governor(store=store) as gov:
        evidence = list(gov.why(bad.id, against=good.id).suspects[0].evidence)
    await expect(page.locator(".found .evidence li")).to_have_text(evidence)

    await tab(page, "Graph").click()
    await step(page, "scripted#2").click()
    assert page.url.endswith(f"#against={good.id}&step=scripted%232")
    await page.reload()
    await expect(page.locator(".step.suspect")).to_contain_text("add#1")
    await page.get_by_label("Stop comparing").click()
    await expect(page.locator(".verdict")).to_contain_text("No suspect")


async def test_a_link_to_a_good_run_that_is_gone_still_shows_the_run(page, store, serve):
    good, bad = adding(store, 2), adding(store, 3)
    await page.goto(serve(store) + link("/run", id=bad.id) + "#view=comparison&against=gone&step=add%231")
    await expect(page.get_by_role("alert")).to_contain_text("There is no run or span 'gone'")
    await selected(page, "add#1")
    await page.get_by_label("The id of another run").press_sequentially(good.id[:8] + "\n")
    await expect(page.locator(".against")).to_contain_text(good.id)


async def test_each_view_of_a_long_run_draws_only_a_part(page, store, serve):
    store_long_run(store, "good", 3_000)
    store_long_run(store, "long", 3_000, odd=1_234)
    await page.goto(serve(store) + "/run?id=long#view=timeline&against=good")
    for view, item in ("Timeline", ".span"), ("Conversation", ".message"), ("Comparison", ".pair"):
        await tab(page, view).click()
        await expect(page.locator(item).first).to_be_attached()
        for key, step_id in ("End", "search#3000"), ("s", "search#1234"):
            await page.keyboard.press(key)
            await selected(page, step_id)
            await expect(step(page, step_id)).to_be_in_viewport()
            assert await page.locator(item).count() <= 100
        await expect(page.locator(f"{item}.suspect")).to_contain_text("search#1234")
    await page.get_by_role("button", name="Later").last.click()
    await expect(page.locator(".pages").first).to_contain_text("1,301 to 1,400 of 3,000 calls")
    await page.get_by_label("Only writes that differ").check()
    await expect(page.locator(".pair")).to_have_count(1)


async def test_markup_stays_text_in_each_view_of_a_narrow_window(page, store, serve):
    report = runs.full_of_markup(store)
    with Governor(store=store) as gov:
        gov.feedback(report.id, ok=False, note=runs.MARKUP)
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(serve(store) + link("/run", id=report.id) + "#against=last")
    for view, item in {**VIEWS, "comparison": ".pair"}.items():
        await tab(page, view).click()
        await expect(page.locator(item).filter(has_text="<img id=pwned").first).to_be_attached()
        await expect(page.locator(".feedback")).to_contain_text("<img id=pwned")
        assert await page.locator("#pwned, img").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") == 360


async def test_the_page_outlasts_a_store_that_goes_away(page, serve):
    require("redis-server")
    with RedisServer(durable=True) as redis:
        await page.goto(serve(redis.url) + link("/run", id=adding(redis.url, 2).id) + "#view=timeline")
        await expect(step(page, "add#1")).to_be_visible()
        redis.kill()
        await step(page, "add#1").click()
        await expect(page.locator(".notice")).to_contain_text(str(redis.port))
        await expect(page.locator(".span.selected")).to_contain_text("add#1")
        await tab(page, "Conversation").click()
        redis.start()
        await expect(page.locator(".message.selected")).to_contain_text("add#1")
        await selected(page, "add#1")
        await expect(page.locator(".notice")).to_be_hidden()

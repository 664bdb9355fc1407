"""The pages of runs, problems, spending, waiting and tools."""

import re
import shlex
from contextlib import closing, contextmanager
from decimal import Decimal
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from playwright.async_api import expect

from governor import Governor
from governor.health.summary import MAX_RUNS
from governor.stores import open_store
from governor.testing import call
from governor.util.formatting import format_duration, format_usd
from governor.viewer.server import create_server
from tests.conformance.stores import samples
from tests.core.viewer import datasets, runs
from tests.core.viewer.datasets import LARGE_SIZE, LARGE_TENANTS

pytestmark = pytest.mark.asyncio(loop_scope="session")
both_stores = pytest.mark.parametrize("kind", ["sqlite", "redis"])

PATHS = ("/", "/problems", "/spending", "/waiting", "/tools")
_READ_TABLE = """table => {
  const text = (cell) => cell.innerText.trim().replace(/\\s+/g, " ");
  const names = [...[...table.tHead.rows].at(-1).cells].map(text);
  const read = (row) => Object.fromEntries([...row.cells].map((cell, at) => [names[at], text(cell)]));
  return [...table.querySelectorAll("tbody tr:not(.remarks)")].map(read);
}"""


async def table(page, *columns, selector="table"):
    rows = await page.locator(selector).first.evaluate(_READ_TABLE)
    return [tuple(row[name] for name in columns) for row in rows]


async def lists(page, *run_ids):
    await expect(page.locator("h1")).to_have_text("Runs")
    await expect(page.locator("tbody .primary")).to_have_text(list(run_ids))


async def follow(page, name, within="body"):
    async with page.expect_navigation():
        await page.locator(within).get_by_role("link", name=name, exact=True).first.click()


async def choose(page, menu, name):
    await page.locator("summary", has_text=menu).click()
    await follow(page, name, ".menu[open]")


async def search(page, text):
    await page.get_by_role("searchbox").fill(text)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


def query_of(page):
    return parse_qsl(urlsplit(page.url).query, keep_blank_values=True)


@both_stores
async def test_empty_pages_say_what_will_appear_and_what_they_cover(page, served, kind):
    headings = ("No runs yet", "No problems", "No spending", "Nothing is waiting", "No tools")
    periods = ("All retained", "All retained", "whole UTC days", "waits now", "All retained")
    for path, heading, period in zip(PATHS, headings, periods, strict=True):
        await page.goto(served(kind, "empty").origin + path)
        await expect(page.locator(".empty h2")).to_contain_text(heading)
        await expect(page.locator("#period")).to_contain_text(period)


@both_stores
async def test_runs_show_labels_and_marks_and_are_filtered_by_a_click(page, served, kind):
    await page.goto(served(kind, "ordinary").origin)
    shown = await table(page, "Run", "Status", "tenant", "plan", "Problems and feedback")
    assert shown[0] == ("costly-refund", "waiting", "acme", "pro", "")
    assert shown[3] == ("lost-1", "completed", "acme", "pro", "suspect: track NETWORK_ERROR bad feedback")
    await follow(page, "acme")
    await follow(page, "Cost ↕")
    assert query_of(page) == [("label", "tenant=acme"), ("order", "costliest")]
    await lists(page, "sum", "lost-1", "costly-refund")
    await follow(page, "NETWORK_ERROR")
    await page.locator(".filter", has_text="acme").click()
    await expect(page.locator("tbody tr")).to_have_count(2)
    await page.locator("tr", has_text="lost-2").locator(".status").click()
    await page.wait_for_url("**/run?id=lost-2")


@both_stores
async def test_search_finds_a_customer_a_run_and_a_thread(page, served, kind):
    await page.goto(served(kind, "ordinary").origin)
    await search(page, "Globex")
    await lists(page, "typo", "lost-2")
    await search(page, "plan=pro")
    await expect(page.locator(".empty h2")).to_have_text("No run matches")
    await follow(page, "Clear all")
    await search(page, "thread of sum")
    await lists(page, "sum")
    await search(page, "lost")
    assert await table(page, "Match", "Kind") == [("lost-1", "run"), ("lost-2", "run")]
    await search(page, "nobody")
    await expect(page.locator(".empty h2")).to_contain_text("Nothing starts with")
    await search(page, "costly")
    assert page.url.endswith("/run?id=costly-refund")


async def test_the_menus_write_the_address_and_other_pages_keep_it(page, served):
    await page.goto(served("sqlite", "ordinary").origin)
    await choose(page, "Period", "Last 24 hours")
    await page.locator("summary", has_text="Filter").click()
    await page.get_by_label("Label").fill("tenant=acme")
    await page.locator("select[name=tool]").select_option("track")
    await page.get_by_role("button", name="Apply").click()
    await lists(page, "lost-1")
    await page.locator("summary", has_text="Columns").click()
    await page.get_by_role("checkbox", name="plan").uncheck()
    await page.get_by_role("button", name="Apply").click()
    await expect(page.locator("th.label")).to_have_text(["tenant"])
    assert query_of(page) == [
        ("since", "1d"),
        ("label", "tenant=acme"),
        ("tool", "track"),
        ("column", "tenant"),
    ]

    await follow(page, "Problems", ".top")
    assert query_of(page) == [("since", "1d"), ("label", "tenant=acme")]
    assert await table(page, "Runs") == [("1",)]
    await page.locator("summary", has_text="Period").click()
    await page.get_by_label("From", exact=True).fill("2020-01-01T09:00")
    await page.get_by_label("To", exact=True).fill("2020-01-02T09:00")
    await page.get_by_role("button", name="Apply").click()
    await expect(page.locator("#period")).to_contain_text(
        re.compile("2020-01-01 09:00 .* to 2020-01-02 09:00")
    )
    await expect(page.locator(".empty h2")).to_have_text("No problems")


@both_stores
async def test_problems_are_grouped_by_cause_at_the_former_address_too(page, served, kind):
    origin = served(kind, "ordinary").origin
    await page.goto(origin + "/failures")
    (cause, *counts), second = await table(page, "Cause", "Runs", "Affected, by tenant")
    assert re.fullmatch("NETWORK_ERROR at track .*the carrier hung up.*", cause)
    assert (counts, second[1:]) == (["2", "acme 1 globex 1"], ("1", "globex 1"))
    times = page.locator("tbody tr").first.locator(".time a")
    assert [await each.get_attribute("href") for each in await times.all()] == [
        "/run?id=lost-1",
        "/run?id=lost-2",
    ]
    await choose(page, "Customers by", "plan")
    await follow(page, "free 1")
    await lists(page, "lost-2")
    await page.goto(origin + "/?task=desk&status=completed&code=TOOL_CALL_INVALID&page=1")
    await lists(page, "typo")


@both_stores
async def test_spending_agrees_with_the_commands(page, served, cli, kind):
    url, origin = served(kind, "ordinary")
    await page.goto(origin + "/spending")
    for by in ("tenant", "plan", "task", "model"):
        await choose(page, "By", by)
        command = shlex.split(await page.locator(".command pre").inner_text())
        reported = cli(*command[1:], "--store", url, "--json").json
        assert reported == cli("spend", "--by", by, "--store", url, "--json").json
        assert await table(page, by, "Calls", "Tokens", "Cost") == [
            (
                row[by] or f"(no {by})",
                f"{row['calls']:,}",
                f"{row['tokens']:,}",
                format_usd(Decimal(row["usd"])),
            )
            for row in reported
        ]
    heights = await page.locator(".chart rect[y]").evaluate_all(
        "all => all.map(each => each.getBBox().height)"
    )
    costs = [float(row["usd"]) for row in reported]
    assert [each / sum(heights) for each in heights] == pytest.approx(
        [each / sum(costs) for each in costs], abs=0.01
    )
    assert await table(page, "Cap", "Limit", "Left", selector="#caps") == [
        (f"tenant={cap['owner']}", "$1.00", format_usd(Decimal(cap["left"])))
        for cap in cli("budget", "--store", url, "--json").json
    ]
    large = [row["model"] for row in reported].index("large")
    await page.locator(f".chart rect.series-{large}").click()
    await lists(page, "sum")
    await page.go_back()
    await follow(page, "tenant=globex")
    await lists(page, "typo", "lost-2")


async def test_spending_says_which_label_it_cannot_apply(page, served):
    await page.goto(served("sqlite", "ordinary").origin + "/spending?label=tenant=acme&label=plan=free")
    await expect(page.locator(".filter")).to_have_text(["tenant acme", "plan free (not applied here)"])
    await follow(page, "desk")
    await lists(page, "sum", "lost-1", "costly-refund")


@both_stores
async def test_what_waits_is_shown_with_the_way_to_answer(page, served, cli, kind):
    url, origin = served(kind, "ordinary")
    await page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    await page.goto(origin + "/waiting")
    approval, amendment = page.locator("article").first, page.locator("article").last
    (question,) = cli("approvals", "--store", url, "--json").json
    for text in ("refund", '"usd": 340', question["description"], question["interrupt"], "asked", "acme"):
        await expect(approval).to_contain_text(text)
    await expect(amendment).to_contain_text(re.compile(r"3 → 9\s*Agent says\s*Long sums"))
    await amendment.get_by_role("button", name="Copy").first.click()
    await expect(amendment).to_contain_text("Copied")
    (asked,) = cli("protocol", "amendments", "--store", url, "--json").json
    assert await page.evaluate("navigator.clipboard.readText()") == f"governor protocol review {asked['id']}"
    await follow(page, "tenant globex")
    await expect(page.locator("#content h2")).to_have_text(["Amendments 1"])


@both_stores
async def test_tools_agree_with_the_command_and_lead_to_their_runs(page, served, cli, kind):
    url, origin = served(kind, "ordinary")
    await page.goto(origin + "/tools")
    changed, failing, *_ = await table(page, "Tool", "Runs", "Failed in", "Definition", "Calls failed", "p95")
    assert changed[:4] == ("search", "0", "0", "breaking change")
    await expect(page.locator(".remarks pre")).to_have_text("governor tools --task desk --accept search")
    track = next(each for each in cli("tools", "--store", url, "--json").json if each["name"] == "track")
    assert failing == ("track", "2", "2", "not pinned", "100.0%", format_duration(track["p95_ms"] / 1000))
    await follow(page, "add")
    await lists(page, "typo", "sum")


@both_stores
async def test_a_large_store_is_paged_to_its_oldest_run(page, served, kind):
    origin = served(kind, "large").origin
    await page.goto(origin + "/?task=brief")
    for name, first in (("Next", 50), ("Next", 100), ("Previous", 50)):
        await follow(page, name)
        await lists(page, *(f"r{LARGE_SIZE - 1 - place}" for place in range(first, first + 50)))
        await expect(page.locator(".pager span")).to_have_text(
            f"{first + 1}\N{EN DASH}{first + 50} of 2,400 runs"
        )
    for query in ("order=oldest", "order=costliest", "tool=archive"):
        await page.goto(f"{origin}/?{query}")
        assert (await table(page, "Run", "Problems and feedback"))[0] == ("r0", "suspect: archive")


@both_stores
async def test_the_totals_of_a_large_store_cover_all_of_it(page, served, kind):
    origin = served(kind, "large").origin
    await page.goto(origin + "/problems")
    assert await table(page, "Cause", "Runs", "First") == [
        ("TIMEOUT at search too slow", "480", "16d ago"),
        ("suspect at archive it is empty", "1", "16d ago"),
    ]
    await follow(page, f"and {LARGE_TENANTS - 3} more")
    counts = await table(page, "Runs", selector="#customers")
    await follow(page, "Next")
    counts += await table(page, "Runs", selector="#customers")
    assert (len(counts), sum(int(count) for (count,) in counts)) == (LARGE_TENANTS, 480)

    await page.goto(origin + "/tools?task=brief")
    assert await table(page, "Tool", "Runs", "Failed in") == [
        ("search", "2,399", "480"),
        ("archive", "1", "0"),
    ]

    await follow(page, "20 to 60 s")
    await lists(page, "r7")
    await expect(page.locator(".filter").last).to_have_text("slowest call search, 20 to 60 s")

    await page.goto(origin + "/spending?by=tenant&since=30d")
    await expect(page.locator(".key span")).to_have_count(7)
    await expect(page.locator(".pager span")).to_have_text(
        ["1\N{EN DASH}20 of 23 rows", "1\N{EN DASH}20 of 23 caps"]
    )
    assert (await table(page, "Run", "Cost", selector="#costliest"))[0] == ("r0", "$5.00")

    await page.goto(origin + "/waiting")
    await follow(page, "Next")
    await expect(page.locator(".primary")).to_have_text(["waits-20", "waits-21", "waits-22"])


@both_stores
async def test_each_count_is_that_of_the_runs_behind_its_link(page, served, kind):
    origin = served(kind, "large").origin
    counts = ".tile[href]:has(span:text-matches('runs|with', 'i')), .choices a, .count, a.tag"
    bars = ".histogram a:is(:first-of-type, :nth-of-type(2), :last-of-type)"
    read = """all => all.map((link) => [
      link.getAttribute("href"), (link.querySelector("strong, b, title") ?? link).textContent.match(/[\\d,]+/)[0],
    ])"""
    for path in ("/?label=tenant=t1&since=15d", "/problems?since=15d", "/tools?task=brief&until=2d"):
        await page.goto(origin + path)
        links = dict(await page.locator(f"{counts}, {bars}").evaluate_all(read))
        assert len(links) > 4
        for href, count in links.items():
            listing = await (await page.request.get(origin + href)).text()
            assert re.search(r"<span>Runs</span> <strong>(.*?)<", listing)[1] == count, href


async def test_no_page_reads_every_run(served, monkeypatch):
    store, read = open_store(served("sqlite", "large").url), set()
    report, summaries_of = store.report, store.summaries_of
    monkeypatch.setattr(store, "report", lambda run_id: read.add(run_id) or report(run_id))
    monkeypatch.setattr(store, "summaries_of", lambda run_ids: read.update(run_ids) or summaries_of(run_ids))
    transport = httpx.ASGITransport(create_server(store).config.app)
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        for path, most in zip(PATHS, (50, 2, 5, LARGE_TENANTS, MAX_RUNS), strict=True):
            read.clear()
            await client.get(f"{path}?since=30d")
            assert 0 < len(read) <= most, path


@contextmanager
def store_gone(request, url):
    if url.startswith("redis"):
        server = request.getfixturevalue("own_redis")
        server.admin.save()
        server.kill()
        restore = server.start
    else:
        folder = Path(url.removeprefix("sqlite:///")).parent
        moved = folder.rename(f"{folder}-moved")
        restore = lambda: moved.rename(folder)  # noqa: E731
    try:
        yield
    finally:
        restore()


async def refresh_until(page, check):
    """Moves the page's clock on, so that the test need not wait for each refresh."""
    for _ in range(300):
        await page.clock.fast_forward(60_000)
        if await check():
            return
        await page.wait_for_timeout(50)
    pytest.fail(f"{page.url} did not change as expected")


@both_stores
async def test_pages_outlast_a_store_that_goes_away_and_comes_back(page, served, request, kind):
    url, origin = served(kind, "ordinary")
    await page.clock.install()
    notice, rows = page.locator("#notice"), page.locator(".primary")
    for path in PATHS:
        await page.goto(origin + path)
        shown = await rows.all_inner_texts()
        with store_gone(request, url):
            await refresh_until(page, notice.is_visible)
            await expect(notice).to_contain_text(re.compile("store.*may be out of date"))
            assert await rows.all_inner_texts() == shown != []
        await refresh_until(page, notice.is_hidden)
    with store_gone(request, url):
        assert (await page.reload()).status == 503
        await expect(page.locator("h1")).to_have_text("The store cannot be read")
    await refresh_until(page, rows.first.is_visible)


async def test_a_store_and_its_runs_appear_and_leave_the_focus_and_menus_alone(page, store, serve):
    await page.goto(serve(store))
    await expect(page.locator(".empty")).to_contain_text("There is no store")
    with closing(open_store(store)) as opened:
        opened.write([samples.run("first")])
        await page.get_by_role("searchbox").fill("half a wo")
        await page.locator("summary", has_text="Period").click()
        await page.get_by_role("link", name="first").focus()
        opened.write([samples.run("second", second=1)])
    await lists(page, "second", "first")
    await expect(page.get_by_role("link", name="first")).to_be_focused()
    await expect(page.get_by_role("searchbox")).to_have_value("half a wo")
    await expect(page.get_by_role("link", name="Last hour")).to_be_visible()


async def test_the_keyboard_is_enough(page, served):
    async def press(*keys):
        # Chromium drops the keys that come before a page's first frame.
        await page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        for key in keys:
            await page.keyboard.press(key)

    await page.goto(served("sqlite", "large").origin)
    await press("/", *"brief", "Enter")
    await page.wait_for_url("**/?task=brief")
    await press("/", "Tab", "Enter", "Tab")
    await expect(page.get_by_role("link", name="Last hour")).to_be_focused()
    await press("Escape")
    await expect(page.locator(".menu:not([open]) summary:focus")).to_contain_text("Period")
    await press("n")
    await page.wait_for_url(re.compile("page=2"))
    await press("j", "j", "j", "k", "Enter")
    await page.wait_for_url(f"**/run?id=r{LARGE_SIZE - 52}")


async def test_pages_fit_a_narrow_window_and_follow_the_colour_scheme(page, served):
    await page.set_viewport_size({"width": 360, "height": 700})
    overflowing = """() => [...document.querySelectorAll("html, .sheet, .top nav")]
      .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.className || each.tagName)"""
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    for path in PATHS:
        await page.goto(served("sqlite", "ordinary").origin + path)
        await page.locator("summary", has_text="Filter").click()
        assert await page.evaluate(overflowing) == [], path
        for scheme, is_light in (("dark", False), ("light", True)):
            await page.emulate_media(color_scheme=scheme)
            assert (await page.evaluate(red) > 128) == is_light


async def test_markup_stays_text_and_any_label_leads_to_its_runs(page, store, serve):
    report = runs.full_of_markup(store)
    with Governor(datasets.PROTOCOL, store=store) as gov:
        script = [datasets.ask_for_more(runs.MARKUP), call("refund", usd=500, note=runs.MARKUP)]
        datasets.serve_ticket(
            gov, "asks", script, tenant=f"{runs.MARKUP}!", **{"a=<img id=pwned>%3D": "b=&c"}
        )
    origin = serve(store)
    for path in (
        "/run?id=<img id=pwned>",
        "/?task=<img id=pwned>",
        "/?q=<img id=pwned>",
        "/?since=<img id=pwned>",
        *PATHS,
    ):
        await page.goto(origin + path)
        await expect(page.locator("main")).to_contain_text("id=pwned")
        assert await page.locator("#pwned, img").count() == 0
    await page.goto(origin)
    await follow(page, "b=&c")
    await lists(page, "asks")
    await page.go_back()
    await page.locator("tbody tr").last.locator("[data-name=tenant] a").click()
    await page.locator("summary", has_text="Filter").click()
    async with page.expect_navigation():
        await page.get_by_role("button", name="Apply").click()
    assert await page.locator("tbody .primary").all_text_contents() == [report.id]
    await page.locator(".primary").click()
    await expect(page.locator(".step.tool")).to_have_count(2)

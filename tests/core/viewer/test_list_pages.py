"""The pages of runs, spending, failures and tools."""

from contextlib import closing

import pytest
from playwright.async_api import expect

from governor.stores import open_store
from tests.conformance.stores import samples
from tests.core.viewer import runs

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def rows(page, tab=None):
    if tab:
        await page.locator(".top").get_by_role("link", name=tab).click()
        await expect(page.locator("h1")).to_have_text(tab)
        await page.wait_for_load_state()
    cells = "all => all.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return {row[0]: row[1:] for row in await page.locator("tbody tr").evaluate_all(cells)}


async def test_the_pages_add_up_the_runs(page, store, serve):
    first, second = runs.agent(store, id="first"), runs.stopped(store, id="second")
    await page.goto(serve(store))
    listed = await rows(page)
    assert list(listed) == ["second", "first"]
    assert listed["first"][:4] == ["completed", "default", "TOOL_CALL_INVALID", "12"]
    assert listed["second"][0] == "stopped"
    assert float(listed["second"][6].lstrip("$")) == pytest.approx(float(second.spent.usd), rel=0.01)

    spending = await rows(page, "Spending")
    assert list(spending) == ["tool.add", "llm", "default"]
    assert spending["tool.add"][1:] == ["2", "0", "$0.006"]
    assert spending["llm"][2] == str(first.spent.tokens + second.spent.tokens)

    assert (await rows(page, "Tools"))["add"][:4:3] == ["ok", "3"]

    failures = await rows(page, "Failures")
    assert {code: row[1:4] for code, row in failures.items()} == {
        "OUTPUT_INVALID": ["1", "1", "1"],
        "TOOL_CALL_INVALID": ["1", "1", "0"],
    }
    await page.get_by_role("link", name="TOOL_CALL_INVALID").click()
    await expect(page.locator("tbody a.mono")).to_have_text(["first"])
    await page.get_by_role("link", name="first").click()
    await expect(page.locator(".step")).to_have_count(12)


async def test_runs_are_paged_and_filtered(page, store, serve):
    with closing(open_store(store)) as opened:
        opened.write([samples.run(f"r{n}", second=n) for n in range(52)])
        opened.write([samples.run("odd", second=99, task="other", status="failed")])
    await page.goto(serve(store))
    listed = page.locator("tbody a.mono")
    await expect(listed).to_have_count(50)
    await page.get_by_label("Pages").get_by_text("2").click()
    await expect(listed).to_have_text(["r2", "r1", "r0"])
    for name, count in (("failed 1", 1), ("All", 50), ("other", 1)):
        await page.get_by_role("link", name=name, exact=True).click()
        await expect(listed).to_have_count(count)


async def test_empty_pages_say_what_will_appear(page, store, serve):
    with closing(open_store(store)) as opened:
        opened.summaries(1)
    origin = serve(store)
    headings = {"/": "No runs", "/spending": "Nothing has", "/failures": "No failures", "/tools": "No tools"}
    for path, heading in headings.items():
        await page.goto(origin + path)
        await expect(page.locator(".empty h2")).to_contain_text(heading)


async def test_a_store_and_its_runs_appear_without_a_reload(page, store, serve):
    await page.goto(serve(store))
    await expect(page.locator(".empty")).to_contain_text("There is no store")
    runs.agent(store, id="first")
    await page.get_by_role("link", name="first").focus()
    runs.agent(store, id="second")
    await expect(page.locator("tbody a.mono")).to_have_text(["second", "first"])
    await expect(page.get_by_role("link", name="first")).to_be_focused()


async def test_markup_is_escaped(page, store, serve):
    runs.full_of_markup(store)
    origin = serve(store)
    for path in ("/spending", "/tools", "/failures", "/run?id=<img id=pwned>", "/?task=<img id=pwned>", "/"):
        await page.goto(origin + path)
        await expect(page.locator("main")).to_contain_text("id=pwned")
        assert await page.locator("#pwned, img").count() == 0
    await page.locator("tbody a.mono").click()
    await expect(page.locator(".step.tool")).to_have_count(2)

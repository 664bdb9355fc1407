"""What the tests of the run page look for in it."""

from playwright.async_api import expect


def step(page, step_id):
    return page.locator(f'[data-step="{step_id}"]')


async def selected(page, step_id):
    await expect(page.locator(".panel h2")).to_have_text(step_id)

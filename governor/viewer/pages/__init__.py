"""The list pages. Each module gathers the values for the template of the same name."""

from governor.viewer.address import RUN_FILTERS, SHARED
from governor.viewer.frame import ListPage
from governor.viewer.pages import problems, runs, spending, tools, waiting

PROBLEMS = ListPage(
    "/problems",
    "Problems",
    (*SHARED, "status", "failure", "tool", "feedback", "cause", "step"),
    problems.content,
)
PAGES = (
    ListPage("/", "Runs", RUN_FILTERS, runs.content),
    PROBLEMS,
    ListPage("/spending", "Spending", SHARED, spending.content),
    ListPage("/waiting", "Waiting", ("task", "label"), waiting.content),
    ListPage("/tools", "Tools", SHARED, tools.content),
)

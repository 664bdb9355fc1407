"""Answers the pauses of a replay as a person answered those of the recorded run."""

from collections.abc import Mapping
from typing import Any

from governor.replay.replayer import Replayer
from governor.replay.saved_run import SavedRun
from governor.util import typed_json
from governor.util.serialization import to_payload

_BREAKPOINT = ""


class RecordedAnswers:
    def __init__(self, saved: SavedRun, replayer: Replayer) -> None:
        self._replayer, self._left_open = replayer, set(saved.questions.values())
        self._answers = [pair for turn in saved.turns if "resume" in turn for pair in _answers_in(turn)]

    def __call__(self, questions: Mapping[str, Any]) -> Mapping[str, Any] | None:
        """What to resume with, by id (empty at a breakpoint), or `None` to leave the application paused."""
        hashes = {key: to_payload(question).hash for key, question in questions.items()}
        taken = {key: self._take(each) for key, each in hashes.items()}
        found = {key: answer for key, answer in taken.items() if answer is not None}
        if found or (not questions and self._take(_BREAKPOINT)):
            self._replayer.calls.resumed = True
            return found
        if not self._left_open.issuperset(hashes.values()):
            self._replayer.note_stop(
                "The application paused with a question that the recorded run did not ask"
            )
        return None

    def _take(self, wanted: str) -> Any:
        at = next((at for at, (question, _) in enumerate(self._answers) if question == wanted), None)
        return None if at is None else self._answers.pop(at)[1]


def _answers_in(turn: dict[str, Any]) -> list[tuple[str, Any]]:
    """Each answer, with the hash of the question that it was given to."""
    answer, questions = typed_json.load(turn["resume"]), turn["asked"]
    if answer is None:
        return [(_BREAKPOINT, True)]
    if isinstance(answer, dict) and answer and answer.keys() <= questions.keys():
        return [(questions[key], each) for key, each in answer.items()]
    return [(question, answer) for question in questions.values()]

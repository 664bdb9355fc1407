"""Compares the conservative token estimate with real tokenizers, by kind of text.

    python benchmarks/estimates.py FOLDER... --hub HuggingFaceTB/SmolLM2-135M-Instruct

The folders are searched for prose, code, JSON, CSV and gettext catalogues. Identifiers, numbers and
random letters are generated. Files are split in two by a hash of their name. `--fit` prints the table
`SAVINGS` of `governor/budget/estimates.py` from one half, and needs scipy. The report is on the other half.
`--hub` needs `tokenizers<0.23`. The table is fitted to cl100k_base, o200k_base and SmolLM2.
"""

import argparse
import base64
import gettext
import json
import random
import statistics
import string
import timeit
import uuid
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from governor.budget.estimates import SAVINGS, class_pairs, conservative_tokens

KINDS = {
    **dict.fromkeys((".md", ".rst", ".pod"), "English documentation"),
    **dict.fromkeys((".py", ".js", ".h", ".pm", ".html"), "code"),
    ".json": "JSON",
    ".csv": "CSV",
    ".mo": "catalogue",
}
SCRIPTS = {"Latin": range(0x250), "Cyrillic": range(0x400, 0x530), "CJK": range(0x3000, 0xD7B0)}
FILES_PER_KIND = {"catalogue": 2_000, "JSON": 800}
SAMPLE_CHARACTERS = (300, 1_000, 3_000)
FIT_MARGIN = 1.1
FIT_WEIGHTS = {"English documentation": 8, "compact JSON": 4, "code": 1.5, "JSON": 1}
"""How much it matters that a kind's estimate is tight. Every kind's must be safe."""

Encoders = dict[str, Callable[[str], list[int]]]


def generated(rng: random.Random) -> Iterator[tuple[str, str]]:
    def letters(alphabet: str, longest: int) -> str:
        return "".join(rng.choices(alphabet, k=rng.randint(2, longest)))

    syllables = [a + b + c for a in "bdfgklmnprstvz" for b in "aeiou" for c in ("", "", "n", "r", "th")]
    makers: list[tuple[str, Callable[[], str]]] = [
        ("UUIDs and hashes", lambda: str(uuid.UUID(int=rng.getrandbits(128)))),
        ("UUIDs and hashes", lambda: rng.randbytes(20).hex()),
        ("base64", lambda: base64.b64encode(rng.randbytes(57)).decode()),
        ("numbers", lambda: str(rng.randrange(10 ** rng.randint(1, 9)))),
        ("numbers", lambda: f"{rng.gauss(0, 1):.6f}"),
        ("random letters", lambda: letters(string.ascii_lowercase, 9)),
        ("random letters", lambda: letters(string.ascii_lowercase, 200)),
        ("random letters", lambda: letters(string.ascii_letters, 30)),
        ("random letters", lambda: letters(string.ascii_uppercase, 30)),
        ("random letters", lambda: letters("acgt", 80)),
        ("invented words", lambda: "".join(rng.choices(syllables, k=rng.randint(1, 5)))),
        ("random letters", lambda: letters(string.printable[:94], 30)),
    ]
    for kind, make in makers:
        for separator in (" ", ", ", "\n") * 5:
            yield kind, separator.join(make() for _ in range(400))


def read(path: Path, kind: str) -> tuple[str, str]:
    if kind == "JSON" and path.stat().st_size % 2:  # Files are indented, and most tools' results are not.
        return "compact JSON", json.dumps(json.loads(path.read_bytes()), ensure_ascii=False)
    if kind != "catalogue":
        return kind, path.read_text(encoding="utf-8")
    with path.open("rb") as file:
        text = "\n".join(value for key, value in gettext.GNUTranslations(file)._catalog.items() if key)
    letters = [ord(each) for each in text[:20_000] if each.isalpha()]
    others = [each for each in letters if each not in SCRIPTS["Latin"]]
    middle = statistics.median_low(others if len(others) > len(letters) / 5 else letters)
    script = next((name for name, codes in SCRIPTS.items() if middle in codes), "other")
    return f"translations, {script} script", text


def found(folders: list[Path], half: int, rng: random.Random) -> Iterator[tuple[str, str]]:
    files = defaultdict(list)
    for path in sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in KINDS):
        if zlib.crc32(path.name.encode()) % 2 == half:
            files[KINDS[path.suffix]].append(path)
    for kind, paths in files.items():
        for path in rng.sample(paths, min(len(paths), FILES_PER_KIND.get(kind, 400))):
            try:
                yield read(path, kind)
            except (OSError, ValueError, IndexError):
                continue  # It is not text, or not a catalogue that Python can read.


def samples(folders: list[Path], half: int) -> Iterator[tuple[str, str]]:
    rng = random.Random(half)
    for kind, text in (*found(folders, half, rng), *generated(rng)):
        if len(text) >= (size := rng.choice(SAMPLE_CHARACTERS)):
            start = rng.randint(0, len(text) - size)
            yield kind, text[start : start + size]


def tokenizers(encodings: list[str], repositories: list[str]) -> Encoders:
    encoders: Encoders = {}
    for name in encodings:
        import tiktoken

        encoders[name] = tiktoken.get_encoding(name).encode_ordinary
    for name in repositories:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_pretrained(name)
        encoders[name] = lambda text, each=tokenizer: each.encode(text, add_special_tokens=False).ids
    return encoders


def as_sent(text: str) -> bytes:
    """A prompt is estimated from its JSON, while the provider counts the text inside."""
    return json.dumps(text, ensure_ascii=False).encode()[1:-1]


def fit(texts: dict[str, list[str]], encoders: Encoders) -> None:
    """A linear program: the lowest estimates that leave every sample a margin over every tokenizer."""
    import numpy as np
    from scipy.optimize import linprog

    shares, room, gain = [], [], np.full(256, -0.002)  # A pair that is rarely seen saves nothing.
    for kind, group in texts.items():
        for text in group:
            sent, counts = as_sent(text), [len(encode(text)) for encode in encoders.values()]
            pairs = np.bincount(np.frombuffer(class_pairs(sent), np.uint8), minlength=256)
            shares.append(pairs / len(sent))
            room.append(max(1 - FIT_MARGIN * max(counts) / len(sent), 0.02))
            gain += FIT_WEIGHTS.get(kind, 0.3) / len(group) * pairs / min(counts)
    savings = linprog(-gain, A_ub=shares, b_ub=room, bounds=(0, 1)).x.reshape(16, 16)
    for members, row in zip(SAVINGS, savings, strict=True):
        print("".join(str(int(8 * each + 1e-6)) for each in row), members)


def report(texts: dict[str, list[str]], encoders: Encoders) -> None:
    print("The estimate over the true count: lowest / median (samples under 1)\n")
    print("| Text | Samples | Share of the bound |", " | ".join(encoders), "|")
    print("|---" * (3 + len(encoders)) + "|")
    for kind, group in sorted(texts.items()):
        estimates = [conservative_tokens(as_sent(text)) for text in group]
        cells = [kind, len(group), f"{sum(estimates) / sum(len(as_sent(text)) for text in group):.2f}"]
        for encode in encoders.values():
            ratios = [estimate / len(encode(text)) for estimate, text in zip(estimates, group, strict=True)]
            under = sum(ratio < 1 for ratio in ratios)
            cells.append(f"{min(ratios):.2f} / {statistics.median(ratios):.2f}" + f" ({under})" * bool(under))
        print("|", " | ".join(map(str, cells)), "|")

    print()
    everything = as_sent("".join(text for group in texts.values() for text in group))
    for size in (200, 4_000, 64_000, 1_000_000):
        text = everything[:size]
        seconds = min(timeit.repeat(lambda text=text: conservative_tokens(text), number=20, repeat=20)) / 20
        print(f"{len(text):,} bytes take {seconds * 1e6:,.0f} microseconds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--tiktoken", nargs="*", default=["cl100k_base", "o200k_base"], metavar="ENCODING")
    parser.add_argument("--hub", nargs="*", default=[], metavar="REPOSITORY")
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    encoders, texts = tokenizers(options.tiktoken, options.hub), defaultdict(list)
    for kind, text in samples(options.folders, half=0 if options.fit else 1):
        texts[kind].append(text)
    (fit if options.fit else report)(texts, encoders)


if __name__ == "__main__":
    main()

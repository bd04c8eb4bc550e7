"""Input past each limit, under a cap on memory and time: it must be refused with its limit, or be done.

The cap is on the resident memory of the whole command. The exit status is 1 if a case breaks it, or ends otherwise.
"""

import argparse
import contextlib
import gzip
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import openpyxl
import psutil

MOST_BYTES = 2e9
MOST_SECONDS = 20
WORDS = "The ferry leaves at noon on weekdays, and at six on Sundays. "
QWEN3 = str(Path(importlib.util.find_spec("trl").origin).parent / "chat_templates/qwen3.jinja")
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}{{ messages }}"
DOUBLES = "{% set n = namespace(s=messages) %}{% for a in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}"


def rows(name, *more):
    usual = [{"prompt": f"Say {number}", "response": str(number)} for number in range(20)]
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in [*usual, *more]))
    return ["data", "--data", name]


def long_prompt(megabytes, text=WORDS):
    return rows("long.jsonl", {"prompt": text * (megabytes * 10**6 // len(text)), "response": "Yes"})


def long_chat(turns, **reply):
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}. {WORDS}"} for n in range(turns)]
    for message in messages[1::2]:
        message.update(reply)
    Path("chat.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    return ["data", "--data", "chat.jsonl", "--max-length", "100000", "--json"]


def packed(piece):
    Path("rows.jsonl.gz").write_bytes(gzip.compress(piece * (2**24 // len(piece))) * 128)
    return ["data", "--data", "rows.jsonl.gz"]


def workbook():
    openpyxl.Workbook().save("plain.xlsx")
    row = b'<row><c t="inlineStr"><is><t>text</t></is></c></row>' * 2**15
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("rows.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        for name in plain.namelist():
            start, _, end = plain.read(name).partition(b"</sheetData>")
            with book.open(name, "w", force_zip64=True) as member:
                member.writelines([start, *[row] * 700, b"</sheetData>", end] if end else [start])
    return ["data", "--data", "rows.xlsx"]


def merged_sheet():
    book = openpyxl.Workbook()
    book.active.merged_cells.add("A1:XFD1048576")
    book.save("merged.xlsx")
    return ["data", "--data", "merged.xlsx"]


def template(text):
    Path("loops.jinja").write_text(text)
    return [*rows("rows.jsonl"), "--chat-template", "loops.jinja"]


def aliases():
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 12)]
    Path("run.yaml").write_text("\n".join(["k0: &k0 [a]", *levels, "data: *k11"]))
    return ["train", "--config", "run.yaml"]


CASES = {
    "A prompt of 60 MB": lambda: long_prompt(60),
    "A prompt of 6 MB": lambda: long_prompt(6),
    "A prompt of 9 MB with no space": lambda: long_prompt(9, "ab"),
    "A prompt of 9 MB, truncated": lambda: [*long_prompt(9), "--overlong", "truncate"],
    "A chat of 1,000 turns": lambda: long_chat(1000),
    "A chat of 1,000 turns, truncated": lambda: [*long_chat(1000), "--max-length", "512", "--overlong", "truncate"],
    "A chat of 2,000 turns": lambda: long_chat(2000),
    "A chat of 20,000 turns": lambda: [*long_chat(20000), "--overlong", "truncate"],
    "A reasoning chat of 500 turns": lambda: [*long_chat(500, reasoning="Hm."), "--chat-template", QWEN3],
    "A gzip of 2 GB of one row": lambda: packed(b'{"text": "a"}\n'),
    "A gzip of a 2 GB line": lambda: packed(b"a"),
    "A workbook of 1.2 GB": workbook,
    "A sheet that is one merged cell": merged_sheet,
    "A template that loops": lambda: template(LOOPS),
    "A template that doubles a text": lambda: template(DOUBLES),
    "Nested YAML aliases": aliases,
}


def run_capped(command):
    """The exit status or None, the seconds, the peak memory and the last line of standard error."""
    started, peak = time.monotonic(), 0
    with Path("errors").open("w+") as errors:
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        while process.poll() is None and peak <= MOST_BYTES and time.monotonic() - started <= MOST_SECONDS:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(part.memory_info().rss for part in [process, *process.children(True)]))
            time.sleep(0.02)
        status = process.poll()
        if status is None:
            process.kill()
        errors.seek(0)
        lines = errors.read().strip().split("\n")
        said = next((line for line in lines if line.startswith("error: ")), lines[-1])  # commands may follow it
        return status, time.monotonic() - started, peak, said


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    failures = 0
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["SFTLIB_CACHE"] = f"{folder}/cache"
        for name, make in CASES.items():
            status, seconds, peak, said = run_capped([sys.executable, "-m", "sftlib", *make(), "--model", model])
            is_right = status == 0 or (status == 2 and "limit" in said)
            failures += not is_right
            outcome = said if status else "done"
            print(
                f"{name}: {seconds:.1f} s, {peak / 1e6:,.0f} MB, {outcome if is_right else f'FAILED ({status}) {said}'}"
            )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

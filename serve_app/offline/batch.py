"""`stillup run-batch`: OpenAI's batch files, read and written a line at a time.

The output is the only record of what is done. So a run that is killed, at any moment, is finished
by running it again.
"""

import codecs
import fcntl
import itertools
import sqlite3
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, BinaryIO

import orjson
from tqdm import tqdm

from contracts.errors import RequestError, StartupError
from serve_app.api.fields import Json, refuse_deep_nesting
from serve_app.api.openai.errors import error_object
from serve_app.offline.client import OfflineEngine
from serve_app.text.json_text import parse_json

_METHODS = {  # of the ingress
    "/v1/chat/completions": "chat",
    "/v1/completions": "complete",
    "/v1/embeddings": "embed",
    "/v1/rerank": "rerank",
    "/v1/score": "score",
    "/v2/rerank": "rerank",
    "/rerank": "rerank",
    "/score": "score",
}
_ROW_START = b'{"id":"batch_req_'
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class _Names:
    """A set of strings that spills to a temporary file, since a batch may be of any size."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute("CREATE TABLE names (name TEXT PRIMARY KEY) WITHOUT ROWID")

    def add(self, name: str) -> bool:
        """Returns whether it is new."""
        return bool(self._table.execute("INSERT OR IGNORE INTO names VALUES (?)", [name]).rowcount)

    def close(self) -> None:
        self._table.close()


class _Output:
    """A row is known by its `custom_id`, or if its line has none, by that line's number."""

    def __init__(self, file: BinaryIO, names: _Names) -> None:
        self._file, self._names = file, names
        self.rows = self.errors = 0
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another run is writing to {file.name}.") from None
        self._read_rows()

    def claim(self, custom_id: str | None, line_number: int) -> bool:
        """Returns whether that row is still missing."""
        return self._names.add(_name_of(custom_id, _line_row_id(line_number)))

    def write_result(self, custom_id: str, result: Json | RequestError) -> None:
        identifier, error = uuid.uuid4().hex, None
        response = {"status_code": 200, "request_id": identifier, "body": result}
        if isinstance(result, RequestError):
            response |= {"status_code": result.status, "body": error_object(result)}
            error = {"code": result.code or "invalid_request", "message": result.message}
        self._write(f"batch_req_{identifier}", custom_id, response, error)

    def write_bad_line(self, number: int, problem: str) -> None:
        error = {"code": "invalid_line", "message": f"Line {number} {problem}."}
        self._write(_line_row_id(number), None, None, error)

    def _write(self, row_id: str, custom_id: str | None, response: Any, error: Any) -> None:
        row = {"id": row_id, "custom_id": custom_id, "response": response, "error": error}
        self._file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
        self._file.flush()
        self.rows += 1
        self.errors += error is not None

    def _read_rows(self) -> None:
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if _is_blank(line):
                continue
            try:
                row = parse_json(line)
                self._names.add(_name_of(row["custom_id"], row["id"]))
                self.errors += row["error"] is not None
            except (ValueError, TypeError, KeyError):
                if _is_cut_row(line):
                    self._file.truncate(self._file.tell() - len(line))
                    return
                raise StartupError(
                    f"Line {number} of {self._file.name} holds other things than a batch's "
                    "result. Delete that line, or name another output file."
                ) from None
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
            self.rows += 1


def run_batch(
    source: Path, target: Path, longest_line: int, start_engine: Callable[[], OfflineEngine]
) -> None:
    """The engine is started only if some request is still missing."""
    try:
        with ExitStack() as stack:
            lines = stack.enter_context(source.open("rb"))
            if lines.peek(2)[:2] in _UTF16_MARKS:
                raise StartupError(f"{source} is saved as UTF-16. Save it as UTF-8.")
            if target.exists() and (not target.is_file() or target.samefile(source)):
                raise StartupError(f"{target} must be an ordinary file, and not the input.")
            done, seen = (stack.enter_context(closing(_Names())) for _ in range(2))
            output = _Output(stack.enter_context(target.open("a+b")), done)
            total = None
            if lines.seekable():
                total = sum(1 for _ in _numbered(lines, longest_line))
                lines.seek(0)
            calls = _missing_calls(_numbered(lines, longest_line), seen, output)
            if first := next(calls, None):
                engine = start_engine()
                stack.callback(engine.shutdown)
                seeded = (
                    (custom_id, method, engine.seeded(body, custom_id))
                    for custom_id, method, body in itertools.chain([first], calls)
                )
                _write_results(stack.enter_context(closing(engine.run(seeded))), output, total)
    except OSError as error:
        raise StartupError(f"Can't use {error.filename or target}: {error.strerror}.") from None
    print(f"{target} has {output.rows} rows, {output.errors} of them errors.")


def _write_results(results: Iterator[tuple[str, Any]], output: _Output, total: int | None) -> None:
    with tqdm(total=total, initial=output.rows, unit="request", mininterval=1) as progress:
        for custom_id, result in results:
            if isinstance(result, RequestError) and result.status == 503:
                raise result  # It is no fault of the line's, which the next run will do.
            output.write_result(custom_id, result)
            progress.update(output.rows - progress.n)


def _numbered(file: BinaryIO, longest: int) -> Iterator[tuple[int, bytes | None]]:
    """The lines that aren't blank. One that is too long is None."""
    for number in itertools.count(1):
        if not (line := file.readline(longest + 1)):
            return
        if len(line) > longest:
            while line and not line.endswith(b"\n"):
                line = file.readline(longest)
            yield number, None
        elif not _is_blank(line):
            yield number, line


def _is_blank(line: bytes) -> bool:
    return not line.removeprefix(codecs.BOM_UTF8).strip()


def _is_cut_row(line: bytes) -> bool:
    """Whether a kill may have left this line, which is not whole JSON."""
    start = line.removeprefix(codecs.BOM_UTF8)[: len(_ROW_START)]
    return _ROW_START.startswith(start) and not line.endswith(b"\n")


def _missing_calls(
    lines: Iterator[tuple[int, bytes | None]], seen: _Names, output: _Output
) -> Iterator[tuple[str, str, Json]]:
    """Lines that can't be run get their rows on the way."""
    for number, line in lines:
        try:
            request = _request_in(line)
            if not seen.add(custom_id := request["custom_id"]):
                raise ValueError(f"repeats the custom_id {custom_id[:200]}")
        except ValueError as problem:
            if output.claim(None, number):
                output.write_bad_line(number, str(problem))
            continue
        if not output.claim(custom_id, number):
            continue
        try:
            call = custom_id, _method_for(request), _body_of(request)
        except RequestError as error:
            output.write_result(custom_id, error)
            continue
        yield call


def _request_in(line: bytes | None) -> Json:
    if line is None:
        raise ValueError("is longer than --max-body-mib")
    try:
        request = parse_json(line)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not (isinstance(request, dict) and isinstance(request.get("custom_id"), str)):
        raise ValueError("needs to be an object with a string for custom_id")
    return request


def _method_for(request: Json) -> str:
    url = request.get("url")
    if str(request.get("method") or "POST").upper() != "POST":
        raise RequestError("method must be POST.", param="method")
    if not (isinstance(url, str) and url in _METHODS):
        raise RequestError(f"url must be one of {', '.join(_METHODS)}.", 404, "url")
    return _METHODS[url]


def _body_of(request: Json) -> Json:
    if not isinstance(body := request.get("body"), dict):
        raise RequestError("body must be an object.", param="body")
    refuse_deep_nesting(body, "body")
    return body


def _line_row_id(number: int) -> str:
    return f"batch_req_line_{number}"


def _name_of(custom_id: str | None, row_id: str) -> str:
    return row_id if custom_id is None else f"custom_id {custom_id}"

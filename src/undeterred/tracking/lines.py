"""Cut a stream of output into the lines that a terminal would be left showing."""

import dataclasses
import re

LONGEST_LINE = 2**16
# What moves the cursor, hides it or erases. Colours, and any other codes, stay in the text.
CURSOR_CODE = re.compile(r"[\r\x08]|\x1b\[[\d;?]{0,16}[A-HJKhlsu]|\x1b[78]")

_CODE = re.compile(rf"(\n|{CURSOR_CODE.pattern})")
_CUT_CODE = re.compile(r"\x1b(\[[\d;?]{0,16})?\Z")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NOT_A_WORD = re.compile(rf"{_COLOUR.pattern}|[^A-Za-z]")
_MOST_ROWS = 200


@dataclasses.dataclass(slots=True)
class _Row:
    text: str = ""
    is_drawn: bool = False  # Written after a carriage return, as a progress bar is.
    logged: str | None = None

    def is_redrawn(self) -> bool:
        """Whether it was logged once, and then written over with the same words."""
        return bool(self.logged and self.text and _words(self.text) == _words(self.logged))


class Screen:
    """A terminal's last rows, each of which becomes a line once nothing will draw over it.

    An ordinary line is given out as soon as it ends. Only the rows of a display are held back:

    - tqdm goes down to a bar and comes back, so rows above the cursor are final once it rests.
    - rich hides the cursor, and draws as many rows as it has just erased, below what is printed.
    - A loop that prints, goes up and prints again is known by its second frame.
    """

    def __init__(self) -> None:
        self._rows = [_Row()]
        self._row = self._column = 0
        self._first_held = self._saved_row = 0
        self._has_returned = False
        self._is_cursor_hidden = False
        self._rows_erased = 0
        self._drawings = 0  # Since the last new line.
        self._cut_code = ""
        self._lines: list[str] = []

    def write(self, output: str) -> list[str]:
        """Take output, and return the lines that are final whatever comes next."""
        output, self._cut_code = self._cut_code + output, ""
        if output[-1:] == "\n" and (line := output[:-1]).isprintable() and self._is_idle():
            self._rows.insert(-1, _Row(line, logged=line))  # Most output, so the shortest way.
            self._first_held = self._row = self._row + 1
            return [line]
        if cut := _CUT_CODE.search(output, max(0, len(output) - 20)):
            output, self._cut_code = output[: cut.start()], cut[0]
        for index, piece in enumerate(_CODE.split(output)):
            if piece == "\n":
                self._new_line()
            elif index % 2:
                self._obey(piece)
            elif piece:
                self._put(piece)
        if len(text := self._rows[self._row].text) > LONGEST_LINE:
            end = text.rfind(" ", -LONGEST_LINE // 2) + 1 or len(text)  # Not inside a secret.
            self._rows[self._row].text = text[:end]
            self._new_line()
            self._put(text[end:])
        return self._taken()

    def may_be_drawing(self) -> bool:
        """Whether a display may be part-way through a frame, so that it is too soon to `settle`."""
        if not (passed := self._rows[self._first_held : self._row]):
            return False
        is_below_a_bar = self._drawings < 2 and any(row.is_drawn for row in passed)
        return is_below_a_bar or self._is_cursor_hidden

    def settle(self) -> list[str]:
        """Return the lines that are final, given that the writer has come to rest."""
        if self._first_held < self._row:
            self._settle()
        return self._taken()

    def finish(self) -> list[str]:
        """Return all that is still held, which is the last state of any display."""
        if not self._drawings:  # A bar that closes moves up, and leaves an old drawing behind.
            closed = {_words(row.text) for row in self._rows[: self._row] if row.is_drawn}
            below = (row for row in self._rows[self._row :] if _words(row.text) not in closed)
            self._rows[self._row :] = below
        self._rows = [row for y, row in enumerate(self._rows) if y < self._row or row.text.strip()]
        self._rows.append(_Row())
        self._go_to(len(self._rows))
        self._release(self._row)
        return self._taken()

    def _is_idle(self) -> bool:
        """Whether the cursor is on a new last row, with nothing held and room for another."""
        is_last = self._first_held == self._row == len(self._rows) - 1 < 2 * _MOST_ROWS
        row = self._rows[-1]
        is_used = row.text or row.logged is not None or self._has_returned or self._drawings
        return is_last and not (is_used or self._is_cursor_hidden)

    def _put(self, text: str) -> None:
        row = self._rows[self._row]
        if self._column < len(row.text) and not _COLOUR.sub("", text):
            return
        row.text = row.text[: self._column] + text
        if not self._column:
            row.is_drawn = self._has_returned
            self._drawings += 1
        self._column = len(row.text)

    def _new_line(self) -> None:
        row = self._rows[self._row]
        self._row += 1
        self._column, self._drawings, self._has_returned = 0, 0, False
        if self._row == len(self._rows):
            self._rows.append(_Row())
        if row.text and not (row.is_drawn or self._is_cursor_hidden or row.is_redrawn()):
            self._release(self._row)
        if self._row > 2 * _MOST_ROWS:
            self._forget(_MOST_ROWS)

    def _obey(self, code: str) -> None:
        row, action, argument = self._rows[self._row], code[-1], code[2:-1]
        count = int(argument) if argument.isdigit() else 1
        if self._is_cursor_hidden and not row.text and not self._drawings:
            self._settle()  # What ends in a new line is no frame of rich's, so save it first.
        if action in "\rG" and count <= 1:
            self._column, self._rows_erased, self._has_returned = 0, 0, True
        elif action in "\bD":
            self._column = max(0, self._column - count)
        elif action in "AF":
            self._go_to(self._row - count)
        elif action in "BE":
            self._go_to(self._row + count)
        elif action in "s7":
            self._saved_row = self._row
        elif action in "u8":
            self._go_to(self._saved_row)
        elif action == "H" and self._is_cursor_hidden:
            self._go_to(0)
        elif action in "JK":
            row.text = "" if argument == "2" else row.text[: self._column]
            if action == "J":
                del self._rows[self._row + 1 :]
        elif argument == "?25":  # A display begins or ends.
            self._is_cursor_hidden, self._rows_erased = action == "l", 0
            self._forget(self._row)

    def _go_to(self, row: int) -> None:
        row = min(max(row, 0), len(self._rows) - 1)
        self._rows_erased += self._row - row
        self._row, self._column, self._drawings = row, 0, 2
        self._first_held = min(self._first_held, row)

    def _settle(self) -> None:
        end = self._row
        if self._is_cursor_hidden and self._rows[end].text:
            end -= max(self._rows_erased, 0)
        else:
            while end > self._first_held and self._rows[end - 1].is_redrawn():
                end -= 1
        self._release(max(end, 0))

    def _release(self, end: int) -> None:
        for row in self._rows[self._first_held : end]:
            is_wiped = (row.is_drawn or row.logged is not None) and not row.text.strip()
            if row.text != row.logged and not is_wiped:
                self._lines.append(row.text)
            row.logged = row.text
        self._first_held = max(self._first_held, end)

    def _forget(self, count: int) -> None:
        self._release(count)
        del self._rows[:count]
        self._row -= count
        self._first_held -= count
        self._saved_row -= count

    def _taken(self) -> list[str]:
        lines, self._lines = self._lines, []
        return lines


def _words(text: str) -> str:
    return _NOT_A_WORD.sub("", text)

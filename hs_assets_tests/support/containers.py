"""Write tables and other files for the readers."""

import csv
import io

ROWS = [
    {"id": "007", "question": 'Où; "ça", ici?', "answer": " NA\n\n\tnull"},
    {"id": "2", "question": "]} \\ \u2028", "answer": "1.50"},
]


def table(delimiter=",", rows=ROWS):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name

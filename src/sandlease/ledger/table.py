"""Maps a struct to a table. Fields that aren't plain values are stored as JSON."""

import secrets
import sqlite3
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

Db = sqlite3.Connection
Row = TypeVar("Row", bound=Struct)


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(6)}"


class Table(Generic[Row]):
    """`where` is always SQL of ours, and values always travel as parameters."""

    def __init__(self, name: str, row_type: type[Row], json: tuple[str, ...] = ()) -> None:
        self._name = name
        self._row_type = row_type
        self._json = json
        self._columns = row_type.__struct_fields__
        self._select = f"SELECT {', '.join(self._columns)} FROM {name} WHERE "

    @cached_property
    def _decoders(self) -> dict[str, Callable[[str], Any]]:
        fields = msgspec.structs.fields(self._row_type)
        return {f.name: msgspec.json.Decoder(f.type).decode for f in fields if f.name in self._json}

    def all(self, db: Db, where: str = "TRUE", *values: object) -> list[Row]:
        rows = []
        for record in db.execute(self._select + where, values):
            fields = dict(zip(self._columns, record, strict=True))
            for column, decode in self._decoders.items():
                if fields[column] is not None:
                    fields[column] = decode(fields[column])
            rows.append(self._row_type(**fields))
        return rows

    def first(self, db: Db, where: str, *values: object) -> Row | None:
        return next(iter(self.all(db, where + " LIMIT 1", *values)), None)

    def count(self, db: Db, where: str, *values: object) -> int:
        query = f"SELECT count(*) FROM {self._name} WHERE {where}"
        return int(db.execute(query, values).fetchone()[0])

    def insert(self, db: Db, row: Row) -> None:
        marks = ", ".join("?" * len(self._columns))
        db.execute(
            f"INSERT INTO {self._name} ({', '.join(self._columns)}) VALUES ({marks})",
            self._encode(msgspec.structs.asdict(row)),
        )

    def update(self, db: Db, where: str, /, *values: object, **changes: object) -> bool:
        """A conditional update. Say whether any row met the condition."""
        assignments = ", ".join(f"{column} = ?" for column in changes)
        query = f"UPDATE {self._name} SET {assignments} WHERE {where}"
        return db.execute(query, [*self._encode(changes), *values]).rowcount > 0

    def delete(self, db: Db, where: str, *values: object) -> bool:
        return db.execute(f"DELETE FROM {self._name} WHERE {where}", values).rowcount > 0

    def _encode(self, fields: dict[str, Any]) -> list[object]:
        return [
            msgspec.json.encode(value).decode()
            if column in self._json and value is not None
            else value
            for column, value in fields.items()
        ]

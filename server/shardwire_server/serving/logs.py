"""Writes a server's log: one line an event on standard error, whatever text it quotes."""

import json
import logging
from datetime import UTC, datetime

from shardwire_core.text import one_line


def configure(format: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.ERROR if level == "error" else None)
    # Libraries are not let below warnings: botocore would log its signed requests.
    logging.getLogger("shardwire_server").setLevel(level.upper())
    logging.captureWarnings(True)


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": moment.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps({**fields, "logger": record.name, "pid": record.process})
        return one_line(" ".join(fields.values()))

"""What the W&B client wrote, read from its own log: 32 KiB blocks of chunks that join into protobuf records."""

import json
import struct

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4  # the kinds of chunk that end a record


def logs(run):
    """A file for each start of the run, oldest first."""
    return sorted((run / "wandb").glob("*run-2*/run-*.wandb"))


def records(path, kind):
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if (left := BLOCK - at % BLOCK) < HEADER:
            at += left
            continue
        _, length, chunk = struct.unpack_from("<IHB", data, at)
        pending += data[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if chunk in (WHOLE, LAST) and at <= len(data):
            record, pending = Record.FromString(pending), b""
            if record.WhichOneof("record_type") == kind:
                yield getattr(record, kind)


def started(path):
    return next(records(path, "run"))


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(path, having):
    return [row for record in records(path, "history") if having in (row := values(record.item))]

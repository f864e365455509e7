"""Writes JSONL, TFRecord and ArrayRecord files."""

import json
import struct

import google_crc32c


def json_lines(values):
    return b"".join(json.dumps(value).encode() + b"\n" for value in values)


def tfrecords(records):
    def checked(data):
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return b"".join(checked(struct.pack("<Q", len(each))) + checked(each) for each in records)


def write_array_record(path, records, options="group_size:1"):
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path
